//! One month's running sums.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use relayd_common::limits::metering::METERED_TENANTS;
use relayd_wire::machine::Machine;
pub use relayd_wire::month::Month;

use crate::Who;
use crate::metering::Rules;

/// The name of the machines, or the tenants, that were too many to keep apart.
pub const OTHERS: &str = "(others)";

/// A monthly quota, and how much of it is used.
#[derive(Debug, PartialEq)]
pub struct Quota {
    /// A tenant or a selector. `None` is the relay.
    pub whose: Option<String>,
    pub used: u64,
    pub bytes: u64,
    pub month: Month,
}

/// The bytes of one month, added up for one set of rules.
#[derive(Debug, Default)]
pub struct Usage {
    pub month: Month,
    pub rules: Arc<Rules>,
    pub relay: u64,
    pub tenants: BTreeMap<Arc<str>, u64>,
    /// One for each of the rules' groups.
    pub groups: Vec<u64>,
}

impl Usage {
    pub fn new(month: Month, rules: Arc<Rules>) -> Self {
        Self { month, groups: vec![0; rules.groups.len()], rules, ..Self::default() }
    }

    /// `groups` are those that the rules match to `who`.
    pub fn add(&mut self, who: &Who, groups: &[usize], bytes: u64) {
        let of_tenant = who.tenant.clone().map(|tenant| self.tenants.entry(tenant).or_default());
        for sum in of_tenant.into_iter().chain([&mut self.relay]) {
            *sum = sum.saturating_add(bytes);
        }
        for &group in groups {
            self.groups[group] = self.groups[group].saturating_add(bytes);
        }
    }

    /// The name under which a tenant is counted.
    pub fn counted_as<'a>(&self, tenant: &'a str) -> &'a str {
        let is_apart = self.tenants.len() < METERED_TENANTS
            || self.tenants.contains_key(tenant)
            || self.rules.tenants.contains_key(tenant)
            || self.rules.groups.iter().any(|(selector, _)| selector.tenant() == Some(tenant));
        if is_apart { tenant } else { OTHERS }
    }

    /// Stands in for `who` where there is no room for it. It keeps all that any quota goes by.
    pub fn fold(&self, who: &Who) -> Who {
        let (user, tags) = who.machine.as_ref().map(|it| (it.user(), it.tags())).unwrap_or_default();
        let machine = Some(Machine::new(OTHERS, user, tags));
        let mut folded = Who { tenant: who.tenant.clone(), machine, ..Who::default() };
        for group in self.rules.groups.matching(who) {
            let (selector, rules) = &self.rules.groups[group];
            if rules.quota.is_some() {
                selector.copy_subject(who, &mut folded);
            }
        }
        folded
    }

    /// The quotas of which at least nine tenths are used.
    pub fn running_out(&self) -> Vec<Quota> {
        let mut quotas = Vec::new();
        let mut note = |whose: Option<&dyn fmt::Display>, used: u64, quota: Option<u64>| {
            if let Some(bytes) = quota.filter(|&bytes| used >= bytes - bytes / 10) {
                quotas.push(Quota { whose: whose.map(ToString::to_string), used, bytes, month: self.month });
            }
        };
        note(None, self.relay, self.rules.relay_quota);
        for (tenant, &used) in &self.tenants {
            note(Some(&format_args!("the tenant {tenant}")), used, self.rules.of(tenant).quota);
        }
        for ((selector, rules), &used) in self.rules.groups.iter().zip(&self.groups) {
            note(Some(selector), used, rules.quota);
        }
        quotas
    }
}
