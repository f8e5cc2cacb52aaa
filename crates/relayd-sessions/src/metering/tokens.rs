use std::time::Duration;

use relayd_common::Moment;

/// How much of its share a key may save up.
const SHARE_BURST: Duration = Duration::from_millis(100);
/// The least to which a write is cut.
const MIN_BURST_BYTES: usize = 16 << 10;
/// How much of a shared rate may be saved up, and how soon an overdraft is made good.
const SHARED_BURST: Duration = Duration::from_millis(250);
/// How much overdraft a shared rate remembers.
const SHARED_DEBT: Duration = Duration::from_secs(10);
/// The part of a shared rate that is handed out even during an overdraft, so that light keys go on.
const SHARED_FLOOR: f64 = 0.25;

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

/// One rate that many keys share.
///
/// Shares rest on the last tick's demands, which are a guess at the next. What the guess gave away too
/// much or too little is kept as a balance and corrects the next shares, so the rate holds over time.
#[derive(Debug, Default)]
pub(super) struct SharedRate {
    balance: f64,
    drawn: f64,
    demands: Vec<f64>,
}

impl SharedRate {
    /// Notes the bytes that a key drew in this tick, and the rate that it could use.
    pub fn note(&mut self, drawn: f64, demand: f64) {
        self.drawn += drawn;
        self.demands.push(demand);
    }

    /// Ends a tick. Returns the rate that any one key may have in the next.
    pub fn divide(&mut self, rate: Option<u64>, seconds: f64) -> f64 {
        let drawn = std::mem::take(&mut self.drawn);
        let mut demands = std::mem::take(&mut self.demands);
        let Some(rate) = rate.map(|rate| rate as f64) else {
            self.balance = 0.0;
            return UNLIMITED;
        };
        let burst = SHARED_BURST.as_secs_f64();
        let debt = SHARED_DEBT.as_secs_f64();
        self.balance = (self.balance + rate * seconds - drawn).clamp(-rate * debt, rate * burst);
        fair_level((rate + self.balance / burst).max(rate * SHARED_FLOOR), &mut demands).min(UNLIMITED)
    }
}

/// Max-min fairness: small demands are met in full, and the others get equal parts of what is left.
pub(super) fn fair_level(capacity: f64, demands: &mut [f64]) -> f64 {
    demands.sort_unstable_by(f64::total_cmp);
    let mut left = capacity;
    let mut level = capacity;
    for (met, &demand) in demands.iter().enumerate() {
        level = left / (demands.len() - met) as f64;
        if demand >= level {
            break;
        }
        left -= demand;
    }
    level
}
