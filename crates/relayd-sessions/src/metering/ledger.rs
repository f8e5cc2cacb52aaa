//! The work of a tick: adding up usage and dividing the shared rates.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use relayd_common::Moment;
use relayd_common::limits::metering::{METERED_TENANTS, TICK};

use super::Rules;
use super::grant::Grant;
use super::meter::Reading;
use super::share::SharedRate;
use super::tokens::UNLIMITED;
use crate::Account;

/// The name under which the tenants beyond [`METERED_TENANTS`] are counted.
const OTHERS: &str = "(others)";

/// A calendar month.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Month {
    pub year: i32,
    /// From 1 to 12.
    pub number: u8,
}

/// The bytes of one month.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub month: Month,
    pub relay: u64,
    pub tenants: BTreeMap<String, u64>,
}

impl Usage {
    /// Only ever forwards: a clock that is set back, as at boot, must not wipe the count.
    fn advance_to(&mut self, month: Month) {
        if month > self.month {
            *self = Self { month, ..Self::default() };
        }
    }

    pub(super) fn add(&mut self, other: Self) {
        self.advance_to(other.month);
        if other.month == self.month {
            self.relay = self.relay.saturating_add(other.relay);
            other.tenants.iter().for_each(|(name, &bytes)| self.add_to_tenant(name, bytes));
        }
    }

    fn add_to_tenant(&mut self, name: &str, bytes: u64) {
        match self.tenants.get_mut(name) {
            Some(used) => *used = used.saturating_add(bytes),
            None => drop(self.tenants.insert(name.to_owned(), bytes)),
        }
    }
}

/// Every key's grant until the next tick.
#[derive(Debug, Default)]
pub struct Terms {
    no_tenant: Grant,
    tenants: HashMap<String, Grant>,
    unlisted_tenant: Grant,
}

impl Terms {
    pub(super) fn grant(&self, tenant: Option<&str>) -> Grant {
        tenant.map_or(self.no_tenant, |name| self.tenants.get(name).copied().unwrap_or(self.unlisted_tenant))
    }

    /// Whether the relay's quota is spent, or that of `tenant`.
    pub fn is_over_quota(&self, tenant: Option<&str>) -> bool {
        self.grant(tenant).over_quota
    }

    /// Whether the same keys are over the same quotas.
    pub fn has_quotas_of(&self, other: &Self) -> bool {
        let mut tenants =
            self.tenants.keys().chain(other.tenants.keys()).map(|name| Some(name.as_str())).chain([None]);
        tenants.all(|tenant| self.is_over_quota(tenant) == other.is_over_quota(tenant))
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub rules: Rules,
    pub usage: Usage,
    /// Holding their accounts also stops a key from clearing its token debt by logging in again.
    pub payers: Vec<Arc<Account>>,
    relay_rate: SharedRate,
    tenant_rates: HashMap<String, SharedRate>,
    last_tick: Moment,
}

impl Ledger {
    /// `unowned` is the bytes that count towards the relay's quota alone.
    pub fn tick(&mut self, now: Moment, month: Month, unowned: u64) -> Terms {
        let seconds = now.since(self.last_tick).as_secs_f64();
        self.last_tick = self.last_tick.max(now);
        let readings = self.read_meters(now, seconds.max(TICK.as_secs_f64() / 10.0));
        self.usage.relay = self.usage.relay.saturating_add(unowned);
        for (tenant, reading) in &readings {
            self.usage.relay = self.usage.relay.saturating_add(reading.billed);
            if let Some(name) = tenant {
                self.note_tenant(name, reading);
            }
        }
        self.usage.advance_to(month);

        let mut terms = self.tenant_terms(seconds);
        for (tenant, Reading { drawn, demand, .. }) in readings {
            self.relay_rate.note(drawn, demand.min(terms.grant(tenant.as_deref()).share));
        }
        let share = self.relay_rate.divide(self.rules.relay_rate, seconds);
        let over_quota = self.rules.relay_quota.is_some_and(|quota| self.usage.relay >= quota);
        for grant in terms.tenants.values_mut().chain([&mut terms.no_tenant, &mut terms.unlisted_tenant]) {
            grant.share = grant.share.min(share);
            grant.over_quota = grant.over_quota || over_quota;
        }
        for payer in &self.payers {
            let grant = terms.grant(payer.tenant().as_deref());
            payer.meter.0.lock().iter_mut().for_each(|buckets| buckets.apply(grant));
        }
        terms
    }

    /// Drops the payers that are idle with full buckets.
    fn read_meters(&mut self, now: Moment, seconds: f64) -> Vec<(Option<Arc<str>>, Reading)> {
        let mut readings = Vec::with_capacity(self.payers.len());
        self.payers.retain(|payer| {
            let tenant = payer.tenant();
            let mut buckets = payer.meter.0.lock();
            match buckets.as_mut().and_then(|buckets| buckets.read(now, seconds)) {
                Some(reading) => readings.push((tenant, reading)),
                None => *buckets = None,
            }
            buckets.is_some()
        });
        readings
    }

    fn note_tenant(&mut self, name: &str, reading: &Reading) {
        let counted = &self.usage.tenants;
        let is_apart = counted.len() < METERED_TENANTS
            || counted.contains_key(name)
            || self.rules.tenants.contains_key(name);
        let name = if is_apart { name } else { OTHERS };
        self.usage.add_to_tenant(name, reading.billed);
        match self.tenant_rates.get_mut(name) {
            Some(rate) => rate.note(reading.drawn, reading.demand),
            None => self.tenant_rates.entry(name.to_owned()).or_default().note(reading.drawn, reading.demand),
        }
    }

    /// The terms as they would be without the relay's own rate and quota.
    fn tenant_terms(&mut self, seconds: f64) -> Terms {
        let Self { rules, usage, tenant_rates, .. } = self;
        tenant_rates.retain(|name, _| usage.tenants.contains_key(name));
        let mut grant = |name: &str| {
            let rules = rules.of(name);
            let used = usage.tenants.get(name).copied().unwrap_or(0);
            let share = match tenant_rates.get_mut(name) {
                Some(shared) => shared.divide(rules.rate, seconds),
                None => rules.rate.map_or(UNLIMITED, |rate| rate as f64),
            };
            Grant {
                key_rate: rules.key_rate,
                share,
                over_quota: rules.quota.is_some_and(|quota| used >= quota),
            }
        };
        let unused = rules.tenants.keys().filter(|name| !usage.tenants.contains_key(*name));
        let tenants: HashMap<_, _> =
            usage.tenants.keys().chain(unused).map(|name| (name.clone(), grant(name))).collect();
        let unlisted_tenant = tenants.get(OTHERS).copied().unwrap_or_else(|| grant(OTHERS));
        Terms {
            no_tenant: Grant { key_rate: rules.each_tenant.key_rate, ..Grant::default() },
            tenants,
            unlisted_tenant,
        }
    }
}
