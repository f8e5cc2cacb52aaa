use std::time::Duration;

use relayd_common::limits::derp::{BURST_TIME, DRAIN_WINDOW, MIN_BURST_BYTES, UNSENT_BYTES};

/// Sizes a receiver's writes by the rate at which it drains, as Linux's byte queue limits do for a network card.
/// What has left the queue cannot be overtaken, so for a slow receiver that must be little.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    limit: u32,
    written: u32,
    waited_micros: u32,
}

impl Default for Burst {
    fn default() -> Self {
        Self { limit: UNSENT_BYTES, written: 0, waited_micros: 0 }
    }
}

impl Burst {
    #[inline]
    pub fn limit(self) -> usize {
        self.limit as usize
    }

    /// Counts a write that took `waited`, and says whether the limit has changed.
    #[inline]
    pub fn note_write(&mut self, bytes: usize, waited: Duration) -> bool {
        self.written += bytes as u32;
        self.waited_micros += waited.min(DRAIN_WINDOW * 100).as_micros() as u32;
        if u128::from(self.waited_micros) < DRAIN_WINDOW.as_micros() && self.written < 32 * self.limit {
            return false;
        }
        let drained = u64::from(self.written) * BURST_TIME.as_micros() as u64;
        let drained = drained / u64::from(self.waited_micros.max(1));
        // A power of two, so that a steady rate changes nothing.
        let limit = 1 << drained.clamp(MIN_BURST_BYTES as u64, UNSENT_BYTES.into()).ilog2();
        std::mem::replace(self, Self { limit, ..Self::default() }).limit != limit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_receivers_rate_both_ways() {
        let mut burst = Burst::default();
        let mut settle = |bytes_per_second: f64| {
            for _ in 0..200 {
                let bytes = burst.limit();
                burst.note_write(bytes, Duration::from_secs_f64(bytes as f64 / bytes_per_second));
            }
            burst.limit() >> 10
        };
        assert_eq!([1e9, 1e6, 1e3, 4e6, 2e7].map(&mut settle), [128, 8, 8, 32, 128]);
    }
}
