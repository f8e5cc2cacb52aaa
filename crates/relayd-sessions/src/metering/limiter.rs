use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_wire::disco::{DISCO_PACKET_BYTES, looks_like_disco};

use super::meter::{Buckets, trickle_of};
use super::terms::Divider;
use super::{Terms, Tokens};
use crate::Account;
use crate::ledger::Usage;

/// How many keys' trickle the mesh peers have together.
const MESH_TRICKLES: usize = 32;

/// Why datagrams may not pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    OverRate,
    OverQuota,
}

/// Charges traffic to its payers. A service asks [`Limiter::if_on`] once a turn or batch, and then calls
/// [`Limiter::shape`] for a stream or [`Limiter::police`] for datagrams.
///
/// Locks are taken in this order: the divider, a meter, the intake.
#[derive(Default)]
pub struct Limiter {
    is_on: CachePadded<AtomicBool>,
    divider: Mutex<Divider>,
    intake: Mutex<Intake>,
    is_relay_over_quota: AtomicBool,
    mesh_trickle: Mutex<Option<Tokens>>,
}

/// Lets an idle payer get its first grant without waiting for the next tick.
#[derive(Default)]
struct Intake {
    terms: Arc<Terms>,
    arrivals: Vec<Arc<Account>>,
    ticker: Option<Waker>,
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

    /// Charges a run of datagrams if it may pass. One that is only over a rate may still pass as part of the trickle,
    /// if `is_vital` says that the path would be given up without it. Over quota it should be: the client then turns to
    /// DERP, where it is told why.
    #[inline]
    pub fn police(
        &self,
        payer: &Arc<Account>,
        bytes: u64,
        now: Moment,
        is_vital: impl FnOnce() -> bool,
    ) -> Result<(), Refusal> {
        self.with_buckets(payer, now, |buckets| {
            if buckets.over_quota {
                return Err(Refusal::OverQuota);
            }
            let passes = buckets.take_datagrams(bytes) || (is_vital() && buckets.take_trickle(bytes, now));
            if passes { Ok(()) } else { Err(Refusal::OverRate) }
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
        is_small_disco(packet) && trickle.take(packet.len() as f64, now)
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
        if let Some(ticker) = intake.ticker.take() {
            ticker.wake();
        }
        let mut grant = intake.terms.grant_of(&who);
        // The last tick computed the share without the new payers, so they split one share until the next.
        grant.share /= intake.arrivals.len() as f64;
        Box::new(Buckets::new(grant))
    }

    /// Ready once a meter has come into use, and so ticks are needed.
    pub fn poll_arrival(&self, cx: &Context<'_>) -> Poll<()> {
        let mut intake = self.intake.lock();
        intake.ticker = intake.arrivals.is_empty().then(|| cx.waker().clone());
        if intake.arrivals.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    /// Puts the rules of `usage` in force, and divides the shared rates anew. Returns whether any payer is still active:
    /// then call it again after a `TICK`.
    pub fn tick(&self, usage: &Usage, now: Moment) -> bool {
        let mut divider = self.divider.lock();
        let arrivals = std::mem::take(&mut self.intake.lock().arrivals);
        let terms = Arc::new(divider.tick(arrivals, usage, now));
        self.is_relay_over_quota.store(terms.is_over_quota(None), Relaxed);
        let _replaced = std::mem::replace(&mut self.intake.lock().terms, terms);
        // Every shard reads this for every turn, so its cache line is left alone unless it changes.
        if self.if_on().is_some() != usage.rules.limit_anything() {
            self.is_on.store(usage.rules.limit_anything(), Relaxed);
        }
        divider.has_payers()
    }

    pub fn terms(&self) -> Arc<Terms> {
        self.intake.lock().terms.clone()
    }
}

fn is_small_disco(packet: &[u8]) -> bool {
    packet.len() <= DISCO_PACKET_BYTES && looks_like_disco(packet)
}
