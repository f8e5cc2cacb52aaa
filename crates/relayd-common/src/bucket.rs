use crate::Moment;

/// So many events a second, and so many at once after a pause.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    interval_nanos: u64,
    burst: u64,
}

impl Rate {
    pub const fn new(per_second: u64, burst: u64) -> Self {
        Self { interval_nanos: 1_000_000_000 / per_second, burst }
    }

    pub const fn per_minute(count: u64, burst: u64) -> Self {
        Self { interval_nanos: 60_000_000_000 / count, burst }
    }
}

impl std::fmt::Display for Rate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match 1_000_000_000 / self.interval_nanos {
            0 => write!(f, "{} a minute, {} at once", 60_000_000_000 / self.interval_nanos, self.burst),
            count => write!(f, "{count} a second, {} at once", self.burst),
        }
    }
}

/// A token bucket, kept as the time at which it is full again. It starts full.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bucket {
    full_at_nanos: u64,
}

impl Bucket {
    /// Takes `count` tokens, whether or not it has them.
    pub fn owe(&mut self, rate: Rate, count: u64, now: Moment) {
        let now = now.as_micros().saturating_mul(1000);
        self.full_at_nanos = self.full_at_nanos.max(now).saturating_add(rate.interval_nanos * count);
    }

    /// Takes a token if there is one.
    #[inline]
    pub fn take(&mut self, rate: Rate, now: Moment) -> bool {
        let now = now.as_micros().saturating_mul(1000);
        let full_at = self.full_at_nanos.max(now).saturating_add(rate.interval_nanos);
        let allowed = full_at - now <= rate.interval_nanos * rate.burst;
        if allowed {
            self.full_at_nanos = full_at;
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gives_the_burst_and_then_the_rate() {
        let (rate, mut bucket) = (Rate::new(10, 3), Bucket::default());
        let mut granted =
            |millis: u64| (0..100).filter(|_| bucket.take(rate, Moment::from_micros(millis * 1000))).count();
        assert_eq!([granted(0), granted(99), granted(100), granted(300), granted(60_000)], [3, 0, 1, 2, 3]);
    }
}
