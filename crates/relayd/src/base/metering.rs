//! The tasks that keep the [ledger](super::ledger) and the limiter going. Without traffic they set no quick timer.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::metering::SAVE_USAGE;
use relayd_common::limits::operator::STATUS_ROWS;
use relayd_common::{Counter, Moment};
use relayd_runtime::vital;
use relayd_sessions::ledger::Month;
use relayd_sessions::metering::{Limiter, TICK, Terms, Tokens};
use relayd_wire::status::{UsageReport, UsageRow};
use tokio::sync::{Notify, watch};
use tokio::time::sleep;

use super::core::Core;
use crate::api::{invalid, storage};
use crate::config::MeteringOptions;
use crate::{Error, MonthlyUsage, Stats};

/// How often counts are collected while no limit needs them sooner.
const COLLECT: Duration = Duration::from_secs(1);
/// How often the calendar is looked at once a quota has been used up.
const CALENDAR: Duration = Duration::from_millis(500);
/// The list of the heaviest machines is used for so many times as long as it took to make.
const LISTING_REUSE: u32 = 50;
/// A list that takes less than this is made anew each time.
const QUICK_LISTING: Duration = Duration::from_millis(20);

pub(crate) struct Metering {
    pub limiter: Limiter,
    pub pauses: Counter,
    connections: Mutex<Option<Tokens>>,
    /// Changes when someone goes over a quota, or is under it again.
    quotas: watch::Sender<Arc<Terms>>,
    replaced: watch::Sender<()>,
    save_due: Notify,
    /// The machines that one answer has room for.
    pub most_listed: usize,
    /// For the status, and until when.
    heaviest: Mutex<(Vec<UsageRow>, Moment)>,
    core: Arc<Core>,
}

impl Metering {
    pub fn new(options: &MeteringOptions, most_listed: usize, core: Arc<Core>) -> Self {
        let metering = Self {
            limiter: Limiter::default(),
            pauses: Counter::default(),
            connections: Mutex::default(),
            quotas: watch::Sender::default(),
            replaced: watch::Sender::default(),
            save_due: Notify::new(),
            most_listed,
            heaviest: Mutex::default(),
            core,
        };
        metering.replace(options);
        metering
    }

    /// Puts limits and blocks in force. Usage and overdrafts carry over. Waits for the disk.
    pub fn replace(&self, MeteringOptions { rules, connections, blocked }: &MeteringOptions) {
        match (&mut *self.connections.lock(), *connections) {
            (Some(tokens), Some(flow)) => tokens.set_flow(flow),
            (tokens, flow) => *tokens = flow.map(Tokens::new),
        }
        self.core.ledger.set_rules(rules.clone(), blocked.clone(), &self.core.table, self.core.now());
        self.tick();
        self.replaced.send_replace(());
    }

    /// The usage of a month such as `2027-01`, or of this one. Waits for the disk.
    pub fn usage(&self, month: Option<&str>) -> Result<UsageReport, Error> {
        self.follow_clock();
        let present = self.core.ledger.usage(self.core.now()).month;
        let wanted: Month = month.map_or(Ok(present), str::parse).map_err(invalid)?;
        let listed = self.core.ledger.list(wanted, self.most_listed, self.core.now());
        let (listing, months) =
            listed.map_err(|cause| storage(format!("cannot read the ledger: {cause}")))?;
        let (month, months) = (wanted.to_string(), Vec::from_iter(months));
        if !months.contains(&month) {
            return Err(invalid(format!("no usage is kept for {month:?}; there is {}", months.join(", "))));
        }
        let machines = listing.machines.into_iter().chain(listing.others.into_values()).collect();
        Ok(UsageReport { month, months, machines, is_fleets: false })
    }

    /// This month's heaviest machines, for a page that asks again and again. Waits for the disk.
    pub fn heaviest(&self) -> Vec<UsageRow> {
        let (mut heaviest, asked) = (self.heaviest.lock(), self.core.now());
        if asked.moment >= heaviest.1 {
            let month = self.core.ledger.usage(asked).month;
            let listed = self.core.ledger.list(month, STATUS_ROWS, asked);
            let took = self.core.clock.now().since(asked.moment).saturating_sub(QUICK_LISTING);
            *heaviest = (
                listed.map(|(listing, _)| listing.machines).unwrap_or_default(),
                asked.moment + took * LISTING_REUSE,
            );
        }
        heaviest.0.clone()
    }

    /// Whether the rate for new connections allows one more.
    pub fn admits_connection(&self, now: Moment) -> bool {
        self.connections.lock().as_mut().is_none_or(|tokens| tokens.take(1.0, now))
    }

    #[cfg(feature = "kernel-forwarding")]
    pub fn watch_policies(&self) -> watch::Receiver<()> {
        self.replaced.subscribe()
    }

    pub fn watch_quotas(&self) -> watch::Receiver<Arc<Terms>> {
        self.quotas.subscribe()
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let usage = self.core.ledger.usage(self.core.now());
        stats.usage = MonthlyUsage { bytes: usage.relay, quota: usage.rules.relay_quota };
        let named = usage.rules.tenants.keys().map(|name| (&**name, 0));
        for (name, bytes) in named.chain(usage.tenants.iter().map(|(name, &bytes)| (&**name, bytes))) {
            stats.tenant_usage.insert(name.into(), MonthlyUsage { bytes, quota: usage.rules.of(name).quota });
        }
    }

    /// Returns whether any payer is still active.
    pub fn tick(&self) -> bool {
        let now = self.core.now();
        let usage = self.core.ledger.usage(now);
        let has_payers = self.limiter.tick(&usage, now.moment);
        let terms = self.limiter.terms();
        self.quotas.send_if_modified(|told| !std::mem::replace(told, terms.clone()).has_quotas_of(&terms));
        has_payers
    }

    fn follow_clock(&self) {
        if self.core.ledger.follow_clock(&self.core.table, self.core.now()) {
            self.tick();
        }
    }

    /// Starts the tasks on the front door's runtime. A slow disk holds up only the one that saves.
    pub fn spawn(self: &Arc<Self>) {
        tokio::spawn(vital(self.clone().keep_ticking()));
        tokio::spawn(vital(self.clone().keep_saving()));
    }

    async fn keep_ticking(self: Arc<Self>) {
        let mut replaced = self.replaced.subscribe();
        let (mut has_payers, mut has_stopped_anyone) = (false, false);
        loop {
            // From then on the clock decides who may send, also when it comes back from a jump.
            has_stopped_anyone |= self.limiter.terms().stops_anyone();
            let due = async {
                if !has_payers {
                    tokio::select! {
                        () = poll_fn(|cx| self.limiter.poll_arrival(cx)) => {}
                        () = poll_fn(|cx| self.core.table.journal.poll_active(cx)) => {}
                        () = sleep(CALENDAR), if has_stopped_anyone => {}
                    }
                }
                sleep(if self.limiter.if_on().is_some() { TICK } else { COLLECT }).await;
            };
            tokio::select! {
                () = due => {}
                _ = replaced.changed() => {}
            }
            has_payers = self.tick();
            if self.core.ledger.is_in_another_month(self.core.now()) {
                self.save_due.notify_one();
            }
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(SAVE_USAGE, self.save_due.notified()).await;
            let metering = self.clone();
            let _ = tokio::task::spawn_blocking(move || {
                metering.follow_clock();
                metering.core.ledger.save(metering.core.now());
                metering.core.ledger.tidy();
            })
            .await;
        }
    }
}
