//! CoDel (RFC 8289) for bridged packets, with times that fit a queue in front of TCP.
//!
//! The queue fills whenever TCP repairs a loss. Dropping then would hand the loss back to the inner stream, so only
//! a delay that stands for many round trips counts.

use std::time::Duration;

use relayd_common::Moment;

/// The delay that may stand, or one round trip if that is more.
const TARGET: Duration = Duration::from_millis(100);
/// How long more may stand before the first drop, in targets.
const INTERVAL: u32 = 10;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Codel {
    /// Set while the delay is above the target.
    next_drop: Option<Moment>,
    drops: u32,
}

impl Codel {
    /// Call it for each chunk that leaves the queue after `waited`.
    pub fn drops(&mut self, waited: Duration, round_trip: Duration, now: Moment) -> bool {
        let target = TARGET.max(round_trip);
        if waited < target {
            *self = Self::default();
            return false;
        }
        let interval = target * INTERVAL;
        if now < *self.next_drop.get_or_insert(now + interval) {
            return false;
        }
        self.drops = self.drops.saturating_add(1);
        self.next_drop = Some(now + interval.div_f32((self.drops as f32).sqrt()));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The milliseconds at which it drops in four seconds, if a chunk leaves every 10 after `waited` of them.
    fn drops(round_trip: u64, waited: impl Fn(u64) -> u64) -> Vec<u64> {
        let mut codel = Codel::default();
        let mut is_dropped = |at: u64| {
            let [waited, round_trip] = [waited(at), round_trip].map(Duration::from_millis);
            codel.drops(waited, round_trip, Moment::from_micros(at * 1000))
        };
        (0..4000).step_by(10).filter(|&at| is_dropped(at)).collect()
    }

    #[test]
    fn a_repair_costs_nothing_and_a_standing_queue_ever_more() {
        assert_eq!(drops(40, |at| at % 800), [0; 0]);
        assert_eq!(drops(300, |_| 250), [0; 0]);
        assert_eq!(drops(40, |_| 150), [1000, 2000, 2710, 3290, 3790]);
    }
}
