//! Rates and quotas: the clock and the disk of [`relayd_sessions::metering`].

mod policy;
mod store;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use relayd_common::limits::metering::{SAVE_USAGE, TICK};
use relayd_common::{Counter, Moment};
use relayd_runtime::{Clock, vital};
use relayd_sessions::metering::{Limiter, Month, Terms, Tokens};
use time::UtcDateTime;
use tokio::sync::watch;

pub(crate) use self::policy::Policy;
use self::store::Store;
use crate::{MonthlyUsage, Stats};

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
    clock: Clock,
}

impl Metering {
    pub fn new(policy: Policy, clock: Clock) -> Self {
        let limiter = Limiter::default();
        let metering = Self {
            quotas: watch::Sender::new(limiter.terms()),
            limiter,
            pauses: Counter::default(),
            connections: Mutex::default(),
            store: OnceLock::new(),
            save_failures: Counter::default(),
            replaced: watch::Sender::default(),
            clock,
        };
        metering.replace(policy);
        metering.quotas.send_replace(metering.limiter.terms());
        metering
    }

    /// Puts `policy` in force. Usage and overdrafts carry over.
    pub fn replace(&self, policy: Policy) {
        let Policy { rules, connections, stored } = policy;
        if let Some((state, usage)) = stored {
            // Later, the file only repeats what is counted here.
            self.store.get_or_init(|| {
                self.limiter.add_usage(usage.clone());
                Mutex::new(Store::new(state, usage))
            });
        } else if rules.has_quota() {
            tracing::warn!("there is no state directory, so a restart sets the month's usage back to zero");
        }
        match (&mut *self.connections.lock(), connections) {
            (Some(tokens), Some(flow)) => tokens.set_flow(flow),
            (tokens, flow) => *tokens = flow.map(Tokens::new),
        }
        self.limiter.set_rules(rules);
        self.tick();
        self.replaced.send_replace(());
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
    }

    /// Waits for the disk.
    fn save(&self) {
        let Some(store) = self.store.get() else { return };
        let mut store = store.lock();
        self.save_failures.add((!store.save(self.limiter.usage())).into());
    }

    fn tick(&self) -> bool {
        let today = UtcDateTime::now();
        self.limiter.tick(self.clock.now(), Month { year: today.year(), number: today.month().into() })
    }

    /// Starts the tasks on the front door's runtime. A slow disk holds up only the one that saves.
    pub fn spawn(self: &Arc<Self>) {
        tokio::spawn(vital(self.clone().keep_ticking()));
        tokio::spawn(vital(self.clone().keep_saving()));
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
