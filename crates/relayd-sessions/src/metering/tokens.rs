use relayd_common::Moment;
use relayd_common::limits::metering::{MIN_BURST_BYTES, SHARE_BURST};

/// A rate that nothing reaches. Unlike infinity, it is safe to calculate with.
pub(super) const UNLIMITED: f64 = 1e15;

/// A token bucket's parameters: bytes a second, and the burst in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ByteRate {
    pub rate: f64,
    pub burst: f64,
}

impl ByteRate {
    pub fn of_bytes(rate: f64, burst: f64) -> Self {
        Self { rate: rate.clamp(1.0, UNLIMITED), burst: burst.clamp(MIN_BURST_BYTES as f64, UNLIMITED) }
    }

    pub(super) fn of_share(rate: f64) -> Self {
        Self::of_bytes(rate, rate * SHARE_BURST.as_secs_f64())
    }
}

/// A token bucket whose rate may change, and which may be overdrawn. It starts full.
#[derive(Clone, Copy, Debug)]
pub struct Tokens {
    pub(super) limit: ByteRate,
    pub(super) balance: f64,
    at: Moment,
}

impl Tokens {
    pub fn new(limit: ByteRate) -> Self {
        Self { limit, balance: limit.burst, at: Moment::START }
    }

    /// Takes `amount` if it is there.
    pub fn take(&mut self, amount: f64, now: Moment) -> bool {
        self.refill(now);
        let is_there = self.balance >= amount;
        if is_there {
            self.balance -= amount;
        }
        is_there
    }

    /// Keeps the balance, as far as it fits.
    pub fn set_flow(&mut self, limit: ByteRate) {
        self.limit = limit;
        self.balance = self.balance.min(limit.burst);
    }

    /// Threads read the clock before they lock, so `now` may be a little earlier than last time.
    #[inline]
    pub(super) fn refill(&mut self, now: Moment) {
        let earned = self.limit.rate * now.since(self.at).as_secs_f64();
        self.balance = (self.balance + earned).min(self.limit.burst);
        self.at = self.at.max(now);
    }

    /// A full bucket covers anything, or a train larger than the burst could never pass.
    #[inline]
    pub(super) fn covers(&self, amount: f64) -> bool {
        self.balance >= amount.min(self.limit.burst)
    }

    pub(super) fn is_full(&self) -> bool {
        self.balance >= self.limit.burst
    }

    #[inline]
    pub(super) fn debt(&self) -> f64 {
        (-self.balance).max(0.0)
    }
}
