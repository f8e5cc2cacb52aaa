//! The work of a tick: dividing the shared rates, and finding who is over a quota.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use relayd_common::Moment;

use super::Rules;
use super::meter::{Grant, Reading};
use super::tokens::{ByteRate, SharedRate, UNLIMITED, fair_level};
use crate::ledger::{OTHERS, Usage};
use crate::{Account, Who};

/// How often shared rates are divided anew and usage is added up.
pub const TICK: Duration = Duration::from_millis(50);

/// Every key's grant until the next tick.
#[derive(Debug, Default)]
pub struct Terms {
    rules: Arc<Rules>,
    no_tenant: Grant,
    tenants: HashMap<Arc<str>, Grant>,
    unlisted_tenant: Grant,
    /// One for each of the rules' groups.
    groups: Vec<Grant>,
}

impl Terms {
    fn of_tenant(&self, tenant: Option<&str>) -> Grant {
        tenant.map_or(self.no_tenant, |name| self.tenants.get(name).copied().unwrap_or(self.unlisted_tenant))
    }

    /// The tenant's grant, narrowed by each of `groups`.
    fn grant(&self, who: &Who, groups: &[usize]) -> Grant {
        let mut grant = self.of_tenant(who.tenant.as_deref());
        let mut key_rate: Option<ByteRate> = None;
        for group in groups.iter().map(|&group| self.groups[group]) {
            key_rate = key_rate.into_iter().chain(group.key_rate).min_by(|a, b| a.rate.total_cmp(&b.rate));
            grant.share = grant.share.min(group.share);
            grant.over_quota |= group.over_quota;
        }
        Grant { key_rate: key_rate.or(grant.key_rate), ..grant }
    }

    pub(super) fn grant_of(&self, who: &Who) -> Grant {
        self.grant(who, &self.rules.groups.matching(who))
    }

    /// Whether any quota that applies to `who` is spent.
    pub fn stops(&self, who: &Who) -> bool {
        self.grant_of(who).over_quota
    }

    /// Whether the relay's quota is spent, or that of `tenant`.
    pub fn is_over_quota(&self, tenant: Option<&str>) -> bool {
        self.of_tenant(tenant).over_quota
    }

    pub fn stops_anyone(&self) -> bool {
        self.tenants.values().chain(&self.groups).chain([&self.no_tenant]).any(|grant| grant.over_quota)
    }

    /// Whether the same keys are over the same quotas.
    pub fn has_quotas_of(&self, other: &Self) -> bool {
        let mut tenants =
            self.tenants.keys().chain(other.tenants.keys()).map(|name| Some(&**name)).chain([None]);
        Arc::ptr_eq(&self.rules, &other.rules)
            && tenants.all(|tenant| self.is_over_quota(tenant) == other.is_over_quota(tenant))
            && self.groups.iter().zip(&other.groups).all(|(own, other)| own.over_quota == other.over_quota)
    }
}

/// An account whose meter is in use. Holding it also stops a key from clearing its token debt by logging in again.
struct Payer {
    account: Arc<Account>,
    who: Arc<Who>,
    /// Matched again only when `who` or the rules change.
    groups: Vec<usize>,
    reading: Reading,
}

/// What one tick leaves to the next.
#[derive(Default)]
pub(super) struct Divider {
    rules: Arc<Rules>,
    payers: Vec<Payer>,
    group_rates: Vec<SharedRate>,
    tenant_rates: HashMap<Arc<str>, SharedRate>,
    relay_rate: SharedRate,
    last_tick: Moment,
}

impl Divider {
    pub fn has_payers(&self) -> bool {
        !self.payers.is_empty()
    }

    pub fn tick(&mut self, arrivals: Vec<Arc<Account>>, usage: &Usage, now: Moment) -> Terms {
        let seconds = now.since(self.last_tick).as_secs_f64();
        self.last_tick = self.last_tick.max(now);
        self.read_meters(arrivals, &usage.rules, now, seconds.max(TICK.as_secs_f64() / 10.0));

        // From the narrowest limit to the widest. What one holds back is left to the others.
        let groups = self.divide_groups(usage, seconds);
        let mut terms = Terms { groups, ..self.divide_tenants(usage, seconds) };
        self.divide_relay(&mut terms, usage, seconds);
        for Payer { account, who, groups, .. } in &self.payers {
            if let Some(buckets) = &mut *account.meter.0.lock() {
                buckets.apply(terms.grant(who, groups));
            }
        }
        terms
    }

    /// Drops the payers that are idle with full buckets.
    fn read_meters(&mut self, arrivals: Vec<Arc<Account>>, rules: &Arc<Rules>, now: Moment, seconds: f64) {
        let has_new_rules = !Arc::ptr_eq(&std::mem::replace(&mut self.rules, rules.clone()), rules);
        if has_new_rules {
            self.group_rates = rules.groups.iter().map(|_| SharedRate::default()).collect();
        }
        self.payers.extend(arrivals.into_iter().map(|account| {
            let who = account.who();
            Payer { groups: rules.groups.matching(&who), account, who, reading: Reading::default() }
        }));
        self.payers.retain_mut(|payer| {
            let who = payer.account.who();
            if has_new_rules || !Arc::ptr_eq(&who, &payer.who) {
                (payer.groups, payer.who) = (rules.groups.matching(&who), who);
            }
            let mut buckets = payer.account.meter.0.lock();
            match buckets.as_mut().and_then(|buckets| buckets.read(now, seconds)) {
                Some(reading) => payer.reading = reading,
                None => *buckets = None,
            }
            buckets.is_some()
        });
    }

    fn divide_groups(&mut self, usage: &Usage, seconds: f64) -> Vec<Grant> {
        for Payer { groups, reading, .. } in &self.payers {
            for &group in groups {
                self.group_rates[group].note(reading.drawn, reading.demand);
            }
        }
        let each = self.rules.groups.iter().zip(&mut self.group_rates).zip(&usage.groups);
        let grants = Vec::from_iter(each.map(|(((_, rules), shared), &used)| Grant {
            key_rate: rules.key_rate,
            share: shared.divide(rules.rate, seconds),
            over_quota: rules.quota.is_some_and(|quota| used >= quota),
        }));
        for Payer { groups, reading, .. } in &mut self.payers {
            reading.demand = groups.iter().map(|&group| grants[group].share).fold(reading.demand, f64::min);
        }
        grants
    }

    fn divide_tenants(&mut self, usage: &Usage, seconds: f64) -> Terms {
        let Self { rules, payers, tenant_rates, .. } = self;
        tenant_rates.retain(|name, _| usage.tenants.contains_key(name));
        for Payer { who, reading, .. } in &*payers {
            if let Some(name) = &who.tenant {
                let name = if usage.counted_as(name) == OTHERS { OTHERS.into() } else { name.clone() };
                tenant_rates.entry(name).or_default().note(reading.drawn, reading.demand);
            }
        }
        let mut tenants = HashMap::new();
        let named = rules.tenants.keys().map(|name| name.as_str().into()).chain([OTHERS.into()]);
        for name in Vec::from_iter(usage.tenants.keys().chain(tenant_rates.keys()).cloned().chain(named)) {
            tenants.entry(name).or_insert_with_key(|name: &Arc<str>| {
                let (rules, used) = (rules.of(name), usage.tenants.get(name).copied().unwrap_or(0));
                let share = match tenant_rates.get_mut(name) {
                    Some(shared) => shared.divide(rules.rate, seconds),
                    None => rules.rate.map_or(UNLIMITED, |rate| rate as f64),
                };
                Grant {
                    key_rate: rules.key_rate,
                    share,
                    over_quota: rules.quota.is_some_and(|quota| used >= quota),
                }
            });
        }
        Terms {
            rules: rules.clone(),
            no_tenant: Grant { key_rate: rules.each_tenant.key_rate, ..Grant::default() },
            unlisted_tenant: tenants[OTHERS],
            tenants,
            groups: Vec::new(),
        }
    }

    /// Tenants get equal parts, however many keys each has. So do the keys that have no tenant, together.
    fn divide_relay(&mut self, terms: &mut Terms, usage: &Usage, seconds: f64) {
        let mut by_tenant = HashMap::<_, (f64, Vec<f64>)>::new();
        for Payer { who, reading, .. } in self.payers.iter().filter(|_| self.rules.relay_rate.is_some()) {
            let tenant = who.tenant.as_deref().map(|name| usage.counted_as(name));
            let (drawn, demands) = by_tenant.entry(tenant).or_default();
            *drawn += reading.drawn;
            demands.push(reading.demand.min(terms.of_tenant(tenant).share));
        }
        for (drawn, demands) in by_tenant.values() {
            self.relay_rate.note(*drawn, demands.iter().sum());
        }
        let part = self.relay_rate.divide(self.rules.relay_rate, seconds);
        let over_quota = self.rules.relay_quota.is_some_and(|quota| usage.relay >= quota);
        let tenants = terms.tenants.iter_mut().map(|(name, grant)| (Some(&**name), grant));
        for (tenant, grant) in
            tenants.chain([(None, &mut terms.no_tenant), (Some(OTHERS), &mut terms.unlisted_tenant)])
        {
            let share = by_tenant.get_mut(&tenant).map_or(part, |(_, demands)| fair_level(part, demands));
            grant.share = grant.share.min(share);
            grant.over_quota |= over_quota;
        }
    }
}
