use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::metering::TRICKLE_RATE;

use super::tokens::UNLIMITED;
use super::{ByteRate, Tokens};

/// How long a paused sender waits before it looks whether its rate has changed.
const PAUSE_RECHECK: Duration = Duration::from_millis(250);
/// Bytes of disco that one key may send at once when nothing else passes.
pub(super) const TRICKLE_BURST_BYTES: usize = 32 << 10;

/// What one key may do until the next tick.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub key_rate: Option<ByteRate>,
    pub share: f64,
    pub over_quota: bool,
}

impl Default for Grant {
    fn default() -> Self {
        Self { key_rate: None, share: UNLIMITED, over_quota: false }
    }
}

impl Grant {
    /// The key's own rate, its share, and the part of them that is kept for datagrams.
    fn rates(self) -> (ByteRate, ByteRate, ByteRate) {
        let own = self.key_rate.unwrap_or(ByteRate::of_share(UNLIMITED));
        let share = ByteRate::of_share(self.share);
        (
            own,
            share,
            ByteRate { rate: own.rate.min(share.rate) / 2.0, burst: own.burst.min(share.burst) / 2.0 },
        )
    }
}

/// One payer's buckets. They exist only from its first charge until all are full again.
#[derive(Default)]
pub(crate) struct Meter(pub(super) Mutex<Option<Box<Buckets>>>);

pub(super) struct Buckets {
    /// The key's own rate.
    own: Tokens,
    /// Its share of its tenant's rate and the relay's.
    share: Tokens,
    /// Half of the lower of those. A stream overdraws them, and would leave nothing for the key's datagrams.
    datagram_reserve: Tokens,
    trickle: Tokens,
    pub over_quota: bool,
    /// Since the last reading: the bytes charged, and whether the share fell short.
    charged: u64,
    wanted_more: bool,
    debt_at_last_reading: f64,
}

/// What a payer did in one tick.
#[derive(Default)]
pub(super) struct Reading {
    /// An overdraft counts as it is paid off, which spreads one large read over the ticks that it stands for.
    pub drawn: f64,
    /// Bytes a second that it could use.
    pub demand: f64,
}

pub(super) fn trickle_of(keys: usize) -> Tokens {
    Tokens::new(ByteRate { rate: (keys * TRICKLE_RATE) as f64, burst: (keys * TRICKLE_BURST_BYTES) as f64 })
}

impl Buckets {
    pub fn new(grant: Grant) -> Self {
        let (own, share, reserve) = grant.rates();
        Self {
            own: Tokens::new(own),
            share: Tokens::new(share),
            datagram_reserve: Tokens::new(reserve),
            trickle: trickle_of(1),
            over_quota: grant.over_quota,
            charged: 0,
            wanted_more: false,
            debt_at_last_reading: 0.0,
        }
    }

    #[inline]
    pub fn refill(&mut self, now: Moment) {
        self.own.refill(now);
        self.share.refill(now);
        self.datagram_reserve.refill(now);
    }

    #[inline]
    pub fn charge(&mut self, bytes: u64) {
        self.own.balance -= bytes as f64;
        self.share.balance -= bytes as f64;
        self.wanted_more |= self.share.balance < 0.0;
        self.charged += bytes;
    }

    /// How long until the overdraft is paid off, or until it is time to look again.
    #[inline]
    pub fn pause(&self) -> Option<Duration> {
        let seconds = (self.own.debt() / self.own.limit.rate).max(self.share.debt() / self.share.limit.rate);
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds.min(PAUSE_RECHECK.as_secs_f64())))
    }

    #[inline]
    pub fn take_datagrams(&mut self, bytes: u64) -> bool {
        let amount = bytes as f64;
        if self.datagram_reserve.covers(amount) {
            self.datagram_reserve.balance -= amount;
        } else if !(self.own.covers(amount) && self.share.covers(amount)) {
            self.wanted_more |= !self.share.covers(amount);
            return false;
        }
        self.charge(bytes);
        true
    }

    /// Charges datagrams that have left, and returns how many bytes the rates and the quota still allow.
    pub fn settle(&mut self, bytes: u64) -> u64 {
        self.charge(bytes);
        self.datagram_reserve.balance = (self.datagram_reserve.balance - bytes as f64).max(0.0);
        if self.over_quota { 0 } else { self.own.balance.min(self.share.balance) as u64 }
    }

    pub fn take_trickle(&mut self, bytes: u64, now: Moment) -> bool {
        self.trickle.take(bytes as f64, now)
    }

    /// Ends a tick. None if fresh buckets would be the same as these.
    pub fn read(&mut self, now: Moment, seconds: f64) -> Option<Reading> {
        self.refill(now);
        self.trickle.refill(now);
        let charged = std::mem::take(&mut self.charged);
        let debt = self.share.debt();
        let drawn = charged as f64 + std::mem::replace(&mut self.debt_at_last_reading, debt) - debt;
        let demand = if std::mem::take(&mut self.wanted_more) || debt > 0.0 {
            (self.own.limit.rate + self.own.balance.max(0.0) / seconds).min(UNLIMITED)
        } else {
            drawn / seconds
        };
        let is_rested =
            [&self.own, &self.share, &self.datagram_reserve, &self.trickle].into_iter().all(Tokens::is_full);
        (demand > 0.0 || !is_rested).then_some(Reading { drawn, demand })
    }

    pub fn apply(&mut self, grant: Grant) {
        let (own, share, reserve) = grant.rates();
        self.own.set_flow(own);
        self.share.set_flow(share);
        self.datagram_reserve.set_flow(reserve);
        self.over_quota = grant.over_quota;
    }
}
