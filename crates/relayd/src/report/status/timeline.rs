//! Throughput and drops over the last hour.

use std::collections::VecDeque;

use relayd_common::Moment;
use relayd_common::limits::operator::SAMPLES;
use relayd_wire::status::Sample;

use crate::Stats;

/// Totals since the start, each with its time: the bytes of DERP, the peer relay and WireGuard, and drops.
#[derive(Default)]
pub(super) struct Timeline(VecDeque<(Moment, [u64; 4])>);

impl Timeline {
    pub fn note(&mut self, stats: &Stats, now: Moment) {
        if self.0.len() > SAMPLES {
            self.0.pop_front();
        }
        let wireguard = stats.wireguard_forwarded.bytes + stats.wireguard_hub_forwarded.bytes;
        let drops = stats.drops.iter().map(|row| row.packets).sum();
        self.0.push_back((now, [stats.derp_sent.bytes, stats.peer_relay_forwarded.bytes, wireguard, drops]));
    }

    pub fn samples(&self, now: Moment) -> Vec<Sample> {
        let steps = self.0.iter().zip(self.0.iter().skip(1));
        steps
            .map(|((start, before), (end, after))| {
                let rate = |at: usize| super::talkers::rate(before[at], after[at], end.since(*start));
                Sample {
                    age_seconds: now.since(*end).as_secs(),
                    derp_bytes_per_second: rate(0),
                    peer_relay_bytes_per_second: rate(1),
                    wireguard_bytes_per_second: rate(2),
                    drops_per_second: rate(3),
                }
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use relayd_common::limits::operator::SAMPLE;

    use super::*;

    #[test]
    fn totals_become_rates_and_only_the_last_hour_is_kept() {
        let (mut timeline, mut stats, mut now) = (Timeline::default(), Stats::default(), Moment::START);
        for _ in 0..2 * SAMPLES {
            now = now + SAMPLE;
            stats.derp_sent.bytes += 5000;
            stats.add_drop("derp", "stale", 10);
            timeline.note(&stats, now);
        }
        let samples = timeline.samples(now);
        let newest = Sample { derp_bytes_per_second: 1000.0, drops_per_second: 2.0, ..Sample::default() };
        assert_eq!((samples.len(), samples[0].age_seconds, samples[SAMPLES - 1]), (SAMPLES, 3595, newest));
    }
}
