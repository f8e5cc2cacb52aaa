//! Decides which queued datagrams are too old to send.

use std::time::Duration;

use relayd_common::Moment;

/// The delay that may stand in the queue.
const TARGET: Duration = Duration::from_millis(100);
/// How long more may stand, as while TCP repairs a loss. Dropping then would hand the loss to the inner stream.
const INTERVAL: Duration = Duration::from_secs(1);

/// Like CoDel, it lets a burst through. But a queue that stands is then cut to the target at once, since a sender may not
/// slow down at all.
#[derive(Default)]
pub(crate) struct Staleness {
    /// When the queue was last well under the target.
    short_at: Moment,
}

impl Staleness {
    pub fn since(short_at: Moment) -> Self {
        Self { short_at }
    }

    /// Call it for each datagram that leaves the queue.
    pub fn is_stale(&mut self, queued: Moment, now: Moment) -> bool {
        let waited = now.since(queued);
        if waited < TARGET / 2 {
            self.short_at = now;
        }
        waited > TARGET && now.since(self.short_at) > INTERVAL
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repair_loses_nothing_and_a_standing_queue_is_cut() {
        let mut staleness = Staleness::default();
        let mut leave = |at: u64, waited: u64| {
            staleness.is_stale(Moment::from_micros((at - waited) * 1000), Moment::from_micros(at * 1000))
        };
        let verdicts = [
            (5000, 0),
            (5600, 590),
            (5900, 300),
            (6100, 300),
            (6110, 90),
            (6200, 110),
            (6300, 10),
            (6800, 400),
        ];
        assert_eq!(
            verdicts.map(|(at, waited)| leave(at, waited)),
            [false, false, false, true, false, true, false, false]
        );
    }
}
