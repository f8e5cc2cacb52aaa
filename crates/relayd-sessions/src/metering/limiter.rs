use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::derp::DISCO_PACKET_BYTES;
use relayd_common::limits::metering::MESH_TRICKLES;
use relayd_wire::disco::looks_like_disco;

use super::ledger::Ledger;
use super::meter::{Buckets, trickle_of};
use super::{Month, Rules, Terms, Tokens, Usage};
use crate::{Account, Selector};

/// Why datagrams may not pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OverRate,
    OverQuota,
}

/// Charges traffic to its payers. A service asks [`Limiter::if_on`] once a turn or batch, and then calls
/// [`Limiter::shape`] for a stream or [`Limiter::police`] for datagrams.
///
/// Locks are taken in this order: the ledger, a meter, the intake.
#[derive(Default)]
pub struct Limiter {
    is_on: CachePadded<AtomicBool>,
    ledger: Mutex<Ledger>,
    intake: Mutex<Intake>,
    is_relay_over_quota: AtomicBool,
    mesh_bytes: AtomicU64,
    mesh_trickle: Mutex<Option<Tokens>>,
}

/// Lets an idle payer get its first grant without waiting for the next tick.
#[derive(Default)]
struct Intake {
    terms: Arc<Terms>,
    arrivals: Vec<Arc<Account>>,
}

impl Limiter {
    /// None while no limit is set.
    #[inline]
    pub fn if_on(&self) -> Option<&Self> {
        self.is_on.load(Relaxed).then_some(self)
    }

    /// Charges bytes that were read already. Returns how long to read no more, after which the caller asks
    /// again with no bytes.
    #[inline]
    pub fn shape(&self, payer: &Arc<Account>, bytes: u64, now: Moment) -> Option<Duration> {
        self.with_buckets(payer, now, |buckets| {
            buckets.charge(bytes);
            buckets.pause()
        })
    }

    /// Charges a run of datagrams if it may pass. If not, and `is_vital` says that paths cannot form without
    /// it, it may still pass as part of the trickle.
    #[inline]
    pub fn police(
        &self,
        payer: &Arc<Account>,
        bytes: u64,
        now: Moment,
        is_vital: impl FnOnce() -> bool,
    ) -> Result<(), Refusal> {
        self.with_buckets(payer, now, |buckets| {
            let passes = !buckets.over_quota && buckets.take_datagrams(bytes);
            if passes || (is_vital() && buckets.take_trickle(bytes, now)) {
                return Ok(());
            }
            Err(if buckets.over_quota { Refusal::OverQuota } else { Refusal::OverRate })
        })
    }

    /// Charges datagrams that the kernel has forwarded already. Returns how many bytes more it may.
    pub fn settle(&self, payer: &Arc<Account>, bytes: u64, now: Moment) -> u64 {
        self.with_buckets(payer, now, |buckets| buckets.settle(bytes))
    }

    #[inline]
    pub fn is_over_quota(&self, payer: &Arc<Account>, now: Moment) -> bool {
        self.with_buckets(payer, now, |buckets| buckets.over_quota)
    }

    pub fn is_relay_over_quota(&self) -> bool {
        self.is_relay_over_quota.load(Relaxed)
    }

    /// Whether a packet of a stream that is over quota may pass all the same.
    pub fn trickle(&self, payer: &Arc<Account>, packet: &[u8], now: Moment) -> bool {
        is_small_disco(packet)
            && self.with_buckets(payer, now, |buckets| buckets.take_trickle(packet.len() as u64, now))
    }

    /// The same for a mesh peer's packet.
    pub fn trickle_from_mesh(&self, packet: &[u8], now: Moment) -> bool {
        let mut trickle = self.mesh_trickle.lock();
        let trickle = trickle.get_or_insert_with(|| trickle_of(MESH_TRICKLES));
        let passes = is_small_disco(packet) && trickle.take(packet.len() as f64, now);
        self.count_from_mesh(if passes { packet.len() as u64 } else { 0 });
        passes
    }

    /// The sender's own relay has applied the rates, so these bytes count only towards this relay's quota.
    pub fn count_from_mesh(&self, bytes: u64) {
        self.mesh_bytes.fetch_add(bytes, Relaxed);
    }

    #[inline]
    fn with_buckets<T>(&self, payer: &Arc<Account>, now: Moment, act: impl FnOnce(&mut Buckets) -> T) -> T {
        let mut buckets = payer.meter.0.lock();
        let buckets = buckets.get_or_insert_with(|| self.enter(payer.clone()));
        buckets.refill(now);
        act(buckets)
    }

    #[cold]
    fn enter(&self, payer: Arc<Account>) -> Box<Buckets> {
        let who = payer.who();
        let mut intake = self.intake.lock();
        intake.arrivals.push(payer);
        let mut grant = intake.terms.grant_of(&who);
        // The last tick computed the share without the new payers, so they split one share until the next.
        grant.share /= intake.arrivals.len() as f64;
        Box::new(Buckets::new(grant))
    }

    /// Adds up usage and divides the shared rates anew. Call it every `TICK`. Returns whether any payer is
    /// still active.
    pub fn tick(&self, now: Moment, month: Month) -> bool {
        let mut ledger = self.ledger.lock();
        let arrivals = std::mem::take(&mut self.intake.lock().arrivals);
        ledger.payers.extend(arrivals);
        let terms = Arc::new(ledger.tick(now, month, self.mesh_bytes.swap(0, Relaxed)));
        self.is_relay_over_quota.store(terms.is_over_quota(None), Relaxed);
        let _replaced = std::mem::replace(&mut self.intake.lock().terms, terms);
        // Every shard reads this for every turn, so its cache line is left alone unless it changes.
        if self.if_on().is_some() != ledger.rules.limit_anything() {
            self.is_on.store(ledger.rules.limit_anything(), Relaxed);
        }
        !ledger.payers.is_empty()
    }

    /// They take effect with the next tick. `used` says what a new group has sent in this month.
    pub fn set_rules(&self, rules: Rules, used: impl Fn(&Selector) -> u64) {
        self.ledger.lock().set_rules(rules, used);
    }

    /// Catches up with what was counted elsewhere, unless that was in an earlier month.
    pub fn raise_usage(&self, usage: Usage) {
        self.ledger.lock().usage.raise_to(usage);
    }

    pub fn rules(&self) -> Rules {
        self.ledger.lock().rules.clone()
    }

    pub fn usage(&self) -> Usage {
        self.ledger.lock().usage.clone()
    }

    pub fn terms(&self) -> Arc<Terms> {
        self.intake.lock().terms.clone()
    }
}

fn is_small_disco(packet: &[u8]) -> bool {
    packet.len() <= DISCO_PACKET_BYTES && looks_like_disco(packet)
}
