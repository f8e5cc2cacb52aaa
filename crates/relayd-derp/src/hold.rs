use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::derp::{HOLD, HOLD_DRAIN_RATE, HOLD_FROM_BYTES, HOLD_SENDER_BYTES, QUEUE_FLOWS};
use relayd_sessions::Route;

/// Backpressure: decides when senders stop reading rather than lose packets to one receiver.
///
/// A sender's connection carries its other peers too, so only a fast receiver may hold it. Each write
/// extends `fast_until` by the time it would take at [`HOLD_DRAIN_RATE`], so a slower receiver never qualifies.
#[derive(Debug, Default)]
pub struct Holds {
    fast_until: Moment,
    held: Vec<Route>,
}

impl Holds {
    #[inline]
    pub fn note_written(&mut self, bytes: usize, now: Moment) {
        let earned = Duration::from_micros(bytes as u64 * 1_000_000 / HOLD_DRAIN_RATE);
        self.fast_until = (self.fast_until.max(now - HOLD / 4) + earned).min(now + HOLD);
    }

    /// Until when `sender`, who has `its_bytes` of `queued_bytes` in the queue, should stop reading.
    #[inline]
    pub fn hold(
        &mut self,
        sender: Route,
        its_bytes: usize,
        queued_bytes: usize,
        now: Moment,
    ) -> Option<Moment> {
        if queued_bytes < HOLD_FROM_BYTES || its_bytes < HOLD_SENDER_BYTES || self.fast_until <= now {
            return None;
        }
        if !self.held.contains(&sender) {
            if self.held.len() >= QUEUE_FLOWS {
                return None;
            }
            self.held.push(sender);
        }
        Some(self.fast_until)
    }

    pub fn shrink(&mut self) {
        self.held.shrink_to_fit();
    }

    /// The next sender that may read again.
    #[inline]
    pub fn release(&mut self, queued_bytes: usize) -> Option<Route> {
        if queued_bytes < HOLD_FROM_BYTES / 2 { self.held.pop() } else { None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WRITE: usize = 96 << 10;

    /// A receiver that drained at this rate for a second, and the time of its last write.
    fn drained_at(bytes_per_second: u64) -> (Holds, Moment) {
        let mut holds = Holds::default();
        let mut now = Moment::from_micros(1_000_000);
        for _ in 0..bytes_per_second / WRITE as u64 {
            now = now + Duration::from_micros(WRITE as u64 * 1_000_000 / bytes_per_second);
            holds.note_written(WRITE, now);
        }
        (holds, now)
    }

    #[test]
    fn only_a_fast_receiver_holds_and_only_bulk_senders_and_only_briefly() {
        let sender = Route::new(0, 0, 1);
        let full = HOLD_FROM_BYTES;
        let (mut slow, now) = drained_at(HOLD_DRAIN_RATE * 9 / 10);
        assert_eq!(slow.hold(sender, full, full, now), None);

        let (mut fast, now) = drained_at(HOLD_DRAIN_RATE * 2);
        assert_eq!(fast.hold(sender, 2048, full, now), None);
        assert_eq!(fast.hold(sender, full, full, now), Some(now + HOLD));
        assert_eq!(fast.hold(sender, full, full, now + HOLD), None);
        assert_eq!([fast.release(full), fast.release(0), fast.release(0)], [None, Some(sender), None]);
    }
}
