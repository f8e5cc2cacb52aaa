//! Usage, rates and quotas: the clock and the disk of [`relayd_sessions::metering`].

mod months;
mod policy;
mod store;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use relayd_common::limits::metering::{SAVE_MACHINE_USAGE, SAVE_USAGE, TICK};
use relayd_common::{Counter, Moment};
use relayd_runtime::vital;
use relayd_sessions::Who;
use relayd_sessions::metering::{Limiter, Month, Terms, Tokens};
use relayd_wire::status::{UsageReport, UsageRow};
use time::UtcDateTime;
use tokio::sync::watch;

use self::months::Months;
pub(crate) use self::policy::Policy;
use self::store::Store;
use super::core::Core;
use crate::api::invalid;
use crate::{Error, MonthlyUsage, Stats};

pub(crate) struct Metering {
    pub limiter: Limiter,
    pub pauses: Counter,
    connections: Mutex<Option<Tokens>>,
    /// Some from the first policy with a quota on. Locked while the disk is written.
    store: OnceLock<Mutex<Store>>,
    pub save_failures: Counter,
    /// Changes when someone goes over a quota, or is under it again.
    quotas: watch::Sender<Arc<Terms>>,
    /// Wakes the tasks, which sleep while no limit needs them.
    replaced: watch::Sender<()>,
    /// Locked while the disk is written.
    months: Mutex<Months>,
    core: Arc<Core>,
}

fn this_month() -> Month {
    let today = UtcDateTime::now();
    Month { year: today.year(), number: today.month().into() }
}

impl Metering {
    pub fn new(policy: Policy, core: Arc<Core>) -> Self {
        // Only a quota makes a fault in that file matter, and the policy has then found it.
        let of_quota = policy.state.as_ref().and_then(|state| store::load(state).ok()).unwrap_or_default();
        let months = Months::open(policy.state.clone(), core.table.usage.clone(), this_month(), of_quota);
        let limiter = Limiter::default();
        let metering = Self {
            quotas: watch::Sender::new(limiter.terms()),
            limiter,
            pauses: Counter::default(),
            connections: Mutex::default(),
            store: OnceLock::new(),
            save_failures: Counter::default(),
            replaced: watch::Sender::default(),
            months: Mutex::new(months),
            core,
        };
        metering.replace(policy);
        metering.quotas.send_replace(metering.limiter.terms());
        metering
    }

    /// Puts `policy` in force. Usage and overdrafts carry over.
    pub fn replace(&self, policy: Policy) {
        let Policy { rules, connections, stored, .. } = policy;
        let rows = self.collect(&mut self.months.lock());
        if let Some((state, usage)) = stored {
            // Later, the file only repeats what is counted here.
            self.store.get_or_init(|| {
                self.limiter.raise_usage(usage.clone());
                Mutex::new(Store::new(state, usage))
            });
        } else if rules.has_quota() {
            tracing::warn!("there is no state directory, so a restart sets the month's usage back to zero");
        }
        match (&mut *self.connections.lock(), connections) {
            (Some(tokens), Some(flow)) => tokens.set_flow(flow),
            (tokens, flow) => *tokens = flow.map(Tokens::new),
        }
        self.limiter.set_rules(rules, |selector| {
            let who = |row: &UsageRow| Who {
                key: row.key,
                ip: None,
                tenant: row.tenant.as_deref().map(Arc::from),
                machine: Some(row.machine.clone()),
            };
            let matching = rows.iter().filter(|row| selector.matches(&who(row)));
            matching.fold(0, |sum, row| sum.saturating_add(row.total()))
        });
        self.tick();
        self.replaced.send_replace(());
    }

    /// Brings the machines' usage up to date, and returns it.
    fn collect(&self, months: &mut Months) -> Vec<UsageRow> {
        self.core.table.payers().iter().for_each(|payer| payer.collect_usage());
        months.turn_to(this_month());
        let rows = self.core.table.usage.rows();
        // While a limit is set the limiter counts for itself, and sooner.
        if self.limiter.if_on().is_none() {
            self.limiter.raise_usage(months::totals(months.month, &rows));
        }
        rows
    }

    /// The usage of a month such as `2027-01`, or of this one. It may wait for the disk.
    pub fn usage(&self, month: Option<&str>) -> Result<UsageReport, Error> {
        let mut months = self.months.lock();
        let rows = self.collect(&mut months);
        let current = months::label(months.month);
        let month = month.unwrap_or(&current).to_owned();
        let kept = months.labels();
        if !kept.contains(&month) {
            return Err(invalid(format!("no usage is kept for {month:?}; there is {}", kept.join(", "))));
        }
        let machines = if month == current { rows } else { months.read(&month)? };
        Ok(UsageReport { month, months: kept, machines })
    }

    fn save_months(&self) {
        let mut months = self.months.lock();
        self.collect(&mut months);
        months.save();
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
        let rules = self.limiter.rules();
        let mut usage = self.limiter.usage();
        stats.usage = MonthlyUsage { bytes: usage.relay, quota: rules.relay_quota };
        for name in rules.tenants.keys() {
            usage.tenants.entry(name.clone()).or_default();
        }
        for (name, bytes) in usage.tenants {
            let quota = rules.of(&name).quota;
            stats.tenant_usage.insert(name, MonthlyUsage { bytes, quota });
        }
    }

    /// Stores the usage up to now, at shutdown.
    pub fn finish(&self) {
        self.tick();
        self.save();
        self.save_months();
    }

    /// Waits for the disk.
    fn save(&self) {
        let Some(store) = self.store.get() else { return };
        let mut store = store.lock();
        self.save_failures.add((!store.save(self.limiter.usage())).into());
    }

    fn tick(&self) -> bool {
        self.limiter.tick(self.core.clock.now(), this_month())
    }

    /// Starts the tasks on the front door's runtime. A slow disk holds up only the one that saves.
    pub fn spawn(self: &Arc<Self>) {
        tokio::spawn(vital(self.clone().keep_ticking()));
        tokio::spawn(vital(self.clone().keep_saving()));
        tokio::spawn(vital(self.clone().keep_saving_months()));
    }

    async fn keep_saving_months(self: Arc<Self>) {
        loop {
            tokio::time::sleep(SAVE_MACHINE_USAGE).await;
            let metering = self.clone();
            let _ = tokio::task::spawn_blocking(move || metering.save_months()).await;
        }
    }

    async fn keep_ticking(self: Arc<Self>) {
        let mut replaced = self.replaced.subscribe();
        loop {
            let has_payers = self.tick();
            let terms = self.limiter.terms();
            let before = self.quotas.borrow().clone();
            if !terms.has_quotas_of(&before) {
                self.log_quotas(&before, &terms);
                self.quotas.send_replace(terms);
            }
            if has_payers || self.limiter.if_on().is_some() {
                tokio::time::sleep(TICK).await;
            } else if replaced.changed().await.is_err() {
                return;
            }
        }
    }

    fn log_quotas(&self, before: &Terms, after: &Terms) {
        let usage = self.limiter.usage();
        let concerns_all = before.is_over_quota(None) || after.is_over_quota(None);
        let tenants = usage.tenants.keys().map(|name| Some(name.as_str())).filter(|_| !concerns_all);
        for tenant in tenants.chain([None]) {
            match (before.is_over_quota(tenant), after.is_over_quota(tenant)) {
                (false, true) => tracing::warn!(tenant, "the monthly quota is used up, so only disco passes"),
                (true, false) => tracing::info!(tenant, "no longer over the monthly quota"),
                _ => {}
            }
        }
    }

    async fn keep_saving(self: Arc<Self>) {
        let mut replaced = self.replaced.subscribe();
        while self.store.get().is_none() && replaced.changed().await.is_ok() {}
        loop {
            tokio::time::sleep(SAVE_USAGE).await;
            let metering = self.clone();
            let _ = tokio::task::spawn_blocking(move || metering.save()).await;
        }
    }
}
