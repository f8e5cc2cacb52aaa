//! Rates and quotas: the clock, the disk and the clients' side of [`relayd_sessions::metering`].

mod limits;
mod policy;
mod report;
mod store;

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use relayd_common::limits::metering::{SAVE_USAGE, TICK};
use relayd_common::{Counter, Moment};
use relayd_runtime::{Clock, vital};
use relayd_sessions::metering::{Limiter, Month, Terms, Tokens};
use relayd_sessions::{Account, Connection};
use time::UtcDateTime;
use tokio::sync::watch;

pub use self::limits::{Limits, TenantLimits};
pub(crate) use self::policy::Policy;
pub use self::report::MonthlyUsage;
use self::store::Store;
use crate::context::Context;

const RELAY_OVER_QUOTA: &str = "This relay has used its monthly traffic quota. Until the month ends (UTC) it only helps to find direct paths.";
const TENANT_OVER_QUOTA: &str = "Your network has used its monthly traffic quota on this relay. Until the month ends (UTC) the relay only helps to find direct paths.";

pub(crate) struct Metering {
    pub limiter: Limiter,
    pub pauses: Counter,
    connections: Mutex<Option<Tokens>>,
    /// Some from the first policy with a quota on. Locked while the disk is written.
    store: OnceLock<Mutex<Store>>,
    save_failures: Counter,
    /// Wakes the tasks, which sleep while no limit needs them.
    replaced: watch::Sender<()>,
    clock: Clock,
}

impl Metering {
    pub fn new(policy: Policy, clock: Clock) -> Self {
        let (limiter, pauses, connections, store, save_failures, replaced) = Default::default();
        let metering = Self { limiter, pauses, connections, store, save_failures, replaced, clock };
        metering.replace(policy);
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

    /// The Health text for a connection, if it is over quota.
    pub fn notice(&self, connection: &Connection) -> Option<&'static str> {
        notice(&self.limiter.if_on()?.terms(), connection)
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
}

fn notice(terms: &Terms, connection: &Connection) -> Option<&'static str> {
    let is_over = !connection.is_mesh() && terms.is_over_quota(connection.account.tenant().as_deref());
    is_over.then(|| if terms.is_over_quota(None) { RELAY_OVER_QUOTA } else { TENANT_OVER_QUOTA })
}

/// Runs `change`, which may give the key another tenant, and tells its clients if that changes their quota.
pub(crate) fn follow_tenant<T>(context: &Context, account: &Account, change: impl FnOnce() -> T) -> T {
    let Some(limiter) = context.metering.limiter.if_on() else { return change() };
    let terms = limiter.terms();
    let is_over = || terms.is_over_quota(account.tenant().as_deref());
    let was_over = is_over();
    let outcome = change();
    if is_over() != was_over {
        for connection in account.connections() {
            context.derp.tell(&connection, notice(&terms, &connection).unwrap_or_default());
        }
    }
    outcome
}

/// Starts the tasks on the front door's runtime. A slow disk holds up only the one that saves.
pub(crate) fn spawn(context: &Arc<Context>) {
    tokio::spawn(vital(keep_ticking(context.clone(), context.metering.limiter.terms())));
    tokio::spawn(vital(keep_saving(context.clone())));
}

async fn keep_ticking(context: Arc<Context>, mut told: Arc<Terms>) {
    let (metering, mut replaced) = (&context.metering, context.metering.replaced.subscribe());
    loop {
        let has_payers = metering.tick();
        let terms = metering.limiter.terms();
        if !terms.has_quotas_of(&told) {
            tell_clients(&context, &told, &terms);
        }
        told = terms;
        if has_payers || metering.limiter.if_on().is_some() {
            tokio::time::sleep(TICK).await;
        } else if replaced.changed().await.is_err() {
            return;
        }
    }
}

fn tell_clients(context: &Context, before: &Terms, after: &Terms) {
    let usage = context.metering.limiter.usage();
    let (relay_was_over, relay_is_over) = (before.is_over_quota(None), after.is_over_quota(None));
    let tenants =
        usage.tenants.keys().map(|name| Some(name.as_str())).filter(|_| !relay_was_over && !relay_is_over);
    for tenant in tenants.chain([None]) {
        match (before.is_over_quota(tenant), after.is_over_quota(tenant)) {
            (false, true) => tracing::warn!(tenant, "the monthly quota is used up, so only disco passes"),
            (true, false) => tracing::info!(tenant, "no longer over the monthly quota"),
            _ => {}
        }
    }
    for (connection, _) in context.table.connections() {
        let text = notice(after, &connection);
        if text != notice(before, &connection) {
            context.derp.tell(&connection, text.unwrap_or_default());
        }
    }
}

async fn keep_saving(context: Arc<Context>) {
    let mut replaced = context.metering.replaced.subscribe();
    while context.metering.store.get().is_none() && replaced.changed().await.is_ok() {}
    loop {
        tokio::time::sleep(SAVE_USAGE).await;
        let context = context.clone();
        let _ = tokio::task::spawn_blocking(move || context.metering.save()).await;
    }
}
