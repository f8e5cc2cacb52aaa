//! The work of a tick: adding up usage and dividing the shared rates.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use relayd_common::Moment;
use relayd_common::limits::metering::{METERED_TENANTS, TICK};

use super::Rules;
use super::grant::Grant;
use super::groups::{Group, narrow};
use super::meter::Reading;
use super::share::SharedRate;
use super::tokens::UNLIMITED;
use crate::{Account, Selector, Who};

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

    /// Takes the higher of each count.
    pub(super) fn raise_to(&mut self, other: Self) {
        self.advance_to(other.month);
        if other.month == self.month {
            self.relay = self.relay.max(other.relay);
            for (name, bytes) in other.tenants {
                let used = self.tenants.entry(name).or_default();
                *used = bytes.max(*used);
            }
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
    groups: Vec<(Selector, Grant)>,
}

impl Terms {
    pub(super) fn grant(&self, tenant: Option<&str>) -> Grant {
        tenant.map_or(self.no_tenant, |name| self.tenants.get(name).copied().unwrap_or(self.unlisted_tenant))
    }

    pub(super) fn grant_of(&self, who: &Who) -> Grant {
        narrow(self.grant(who.tenant.as_deref()), &self.groups, who)
    }

    /// Whether any quota that applies to `who` is spent.
    pub fn stops(&self, who: &Who) -> bool {
        self.grant_of(who).over_quota
    }

    /// The machines, users and tags whose quota is spent.
    pub fn spent_groups(&self) -> impl Iterator<Item = &Selector> {
        self.groups.iter().filter(|(_, grant)| grant.over_quota).map(|(selector, _)| selector)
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
            && self.spent_groups().eq(other.spent_groups())
    }
}

#[derive(Default)]
pub(super) struct Ledger {
    pub rules: Rules,
    pub usage: Usage,
    /// Holding their accounts also stops a key from clearing its token debt by logging in again.
    pub payers: Vec<Arc<Account>>,
    groups: Vec<Group>,
    relay_rate: SharedRate,
    tenant_rates: HashMap<String, SharedRate>,
    last_tick: Moment,
}

impl Ledger {
    /// A group that stays keeps its count. `used` gives that of a new one.
    pub fn set_rules(&mut self, rules: Rules, used: impl Fn(&Selector) -> u64) {
        let mut before = std::mem::take(&mut self.groups);
        for (selector, rules) in rules.groups.iter().cloned() {
            let kept = before.iter().position(|group| group.selector == selector);
            self.groups.push(match kept.map(|place| before.swap_remove(place)) {
                Some(group) => Group { rules, ..group },
                None => Group { used: used(&selector), selector, rules, rate: SharedRate::default() },
            });
        }
        self.rules = rules;
    }

    /// `unowned` is the bytes that count towards the relay's quota alone.
    pub fn tick(&mut self, now: Moment, month: Month, unowned: u64) -> Terms {
        let seconds = now.since(self.last_tick).as_secs_f64();
        self.last_tick = self.last_tick.max(now);
        let mut readings = self.read_meters(now, seconds.max(TICK.as_secs_f64() / 10.0));
        for group in &mut self.groups {
            readings.iter().for_each(|(who, reading)| group.note(who, reading));
            if month > self.usage.month && self.usage.month != Month::default() {
                group.used = 0;
            }
        }
        let groups: Vec<_> = self.groups.iter_mut().map(|group| group.end_tick(seconds)).collect();

        self.usage.relay = self.usage.relay.saturating_add(unowned);
        for (who, reading) in &mut readings {
            // What its group holds back is left to the others.
            reading.demand = reading.demand.min(narrow(Grant::default(), &groups, who).share);
            self.usage.relay = self.usage.relay.saturating_add(reading.billed);
            if let Some(name) = &who.tenant {
                self.note_tenant(name, reading);
            }
        }
        self.usage.advance_to(month);

        let mut terms = Terms { groups, ..self.tenant_terms(seconds) };
        for (who, Reading { drawn, demand, .. }) in readings {
            self.relay_rate.note(drawn, demand.min(terms.grant(who.tenant.as_deref()).share));
        }
        let share = self.relay_rate.divide(self.rules.relay_rate, seconds);
        let over_quota = self.rules.relay_quota.is_some_and(|quota| self.usage.relay >= quota);
        for grant in terms.tenants.values_mut().chain([&mut terms.no_tenant, &mut terms.unlisted_tenant]) {
            grant.share = grant.share.min(share);
            grant.over_quota = grant.over_quota || over_quota;
        }
        for payer in &self.payers {
            let grant = terms.grant_of(&payer.who());
            payer.meter.0.lock().iter_mut().for_each(|buckets| buckets.apply(grant));
        }
        terms
    }

    /// Drops the payers that are idle with full buckets.
    fn read_meters(&mut self, now: Moment, seconds: f64) -> Vec<(Who, Reading)> {
        let mut readings = Vec::with_capacity(self.payers.len());
        self.payers.retain(|payer| {
            let who = payer.who();
            let mut buckets = payer.meter.0.lock();
            match buckets.as_mut().and_then(|buckets| buckets.read(now, seconds)) {
                Some(reading) => readings.push((who, reading)),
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
            groups: Vec::new(),
        }
    }
}
