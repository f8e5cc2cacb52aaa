//! Decides when a shard pauses to let packets gather, as a network card moderates its interrupts.
//!
//! Stock clients write each packet by itself, so most of what a packet costs is the wake-up for it.

use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::wakeups::{
    BUSY_WAKEUPS, FULL_BATCH, GOOD_BATCH, IDLE_PAUSES, NATURAL_BATCH, PAUSE_BACKOFF, SLEEP_OVERSHOOT,
};

/// What a shard has read between waking and running out of work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wakeup {
    pub packets: u32,
    /// Those whose sender had been sent nothing since its packet before. A ping-pong has none.
    pub streamed: u32,
}

#[derive(Debug)]
pub struct Moderation {
    longest: Duration,
    /// When the last wake-up's work was done.
    idle_since: Moment,
    state: State,
    not_before: Moment,
}

#[derive(Debug)]
enum State {
    Watching { close_wakeups: u32 },
    Pausing { length: Duration, in_vain: u32, has_gathered: bool },
}

impl Moderation {
    /// No packet waits longer than `delay`.
    pub fn new(delay: Duration) -> Self {
        Self {
            longest: delay.saturating_sub(SLEEP_OVERSHOOT).max(delay / 2),
            idle_since: Moment::START,
            state: State::Watching { close_wakeups: 0 },
            not_before: Moment::START,
        }
    }

    /// Call it when a wake-up's work is done. Returns how long to pause.
    pub fn pause_after(&mut self, wakeup: Wakeup, now: Moment) -> Option<Duration> {
        let gap = now.since(std::mem::replace(&mut self.idle_since, now));
        self.state = match self.state {
            State::Watching { close_wakeups } => {
                let is_close = gap < self.longest / 2 && wakeup.packets < NATURAL_BATCH;
                let close_wakeups =
                    if is_close { close_wakeups.saturating_add(wakeup.streamed.min(1)) } else { 0 };
                if close_wakeups >= BUSY_WAKEUPS && now >= self.not_before {
                    let length = (gap * GOOD_BATCH).clamp(self.longest / 2, self.longest);
                    State::Pausing { length, in_vain: 0, has_gathered: false }
                } else {
                    State::Watching { close_wakeups }
                }
            }
            State::Pausing { length, in_vain, has_gathered } => {
                let gathered = wakeup.streamed > 0 && wakeup.packets > 1;
                let in_vain = if gathered { 0 } else { in_vain + 1 };
                let length = self.next_length(length, wakeup.packets);
                if in_vain >= IDLE_PAUSES && !has_gathered {
                    // The sender waits for each packet to arrive, by some other way than this relay.
                    self.not_before = now + PAUSE_BACKOFF;
                }
                let has_rested = gap > self.longest * 4;
                if in_vain >= IDLE_PAUSES || has_rested || length < self.longest / 8 {
                    State::Watching { close_wakeups: 0 }
                } else {
                    State::Pausing { length, in_vain, has_gathered: has_gathered || gathered }
                }
            }
        };
        match self.state {
            State::Watching { .. } => None,
            State::Pausing { length, .. } => Some(length),
        }
    }

    /// Beyond a good batch a longer pause saves the relay little, and slows the TCP stream inside the tunnel.
    fn next_length(&self, length: Duration, gathered: u32) -> Duration {
        let step = self.longest / 8;
        let half = self.longest / 2;
        if gathered <= GOOD_BATCH {
            (length + step).min(self.longest)
        } else if gathered > FULL_BATCH {
            length / 2
        } else if length > half {
            (length - step).max(half)
        } else if gathered < FULL_BATCH / 2 {
            (length * 2).min(half)
        } else {
            length
        }
    }
}

#[cfg(test)]
mod tests {
    use relayd_common::limits::wakeups::BATCH_DELAY;

    use super::*;

    /// The wake-ups and the pauses of one second, in which `next` says what a pause of some microseconds gathers
    /// and when the shard wakes for it.
    fn second(delay: Duration, next: impl Fn(u64) -> (Wakeup, u64)) -> (usize, Vec<Duration>) {
        let mut moderation = Moderation::new(delay);
        let mut pauses = Vec::new();
        let mut pause = None;
        let mut micros = 0;
        for wakeups in 0.. {
            if micros >= 1_000_000 {
                return (wakeups, pauses);
            }
            let (wakeup, after) = next(pause.map_or(0, |pause: Duration| pause.as_micros() as u64));
            micros += after;
            pause = moderation.pause_after(wakeup, Moment::from_micros(micros));
            pauses.extend(pause);
        }
        unreachable!()
    }

    fn stream(micros_apart: u64) -> impl Fn(u64) -> (Wakeup, u64) {
        move |paused| {
            let packets = (paused / micros_apart).max(1) as u32;
            (Wakeup { packets, streamed: packets }, paused.max(micros_apart))
        }
    }

    #[test]
    fn a_stream_is_gathered_within_the_delay() {
        let (wakeups, pauses) = second(BATCH_DELAY, stream(100));
        assert!(wakeups < 1200 && pauses.iter().all(|&pause| pause + SLEEP_OVERSHOOT <= BATCH_DELAY));
        let (_, pauses) = second(BATCH_DELAY, stream(5));
        assert!(pauses.last().unwrap().as_micros() / 5 <= FULL_BATCH.into());
        assert_eq!(second(Duration::ZERO, stream(100)), (10_000, Vec::new()));
    }

    #[test]
    fn a_faster_stream_waits_less() {
        let settled = |micros_apart| second(BATCH_DELAY, stream(micros_apart)).1.last().unwrap().as_micros();
        assert_eq!([100, 25, 8].map(settled), [900, 450, 450]);
        assert!((550..800).contains(&settled(50)));
    }

    #[test]
    fn a_quiet_relay_a_ping_pong_and_whole_batches_never_wait() {
        assert_eq!(second(BATCH_DELAY, stream(2000)).1, []);
        assert_eq!(second(BATCH_DELAY, |_| (Wakeup { packets: 1, streamed: 0 }, 30)).1, []);
        assert_eq!(second(BATCH_DELAY, |_| (Wakeup { packets: 16, streamed: 16 }, 30)).1, []);
    }

    #[test]
    fn a_sender_that_waits_for_each_packet_loses_little_to_trials() {
        let (_, pauses) = second(BATCH_DELAY, |paused| (Wakeup { packets: 1, streamed: 1 }, paused.max(30)));
        assert!(pauses.iter().sum::<Duration>() < Duration::from_millis(20));
    }
}
