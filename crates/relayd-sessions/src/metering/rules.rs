use std::collections::BTreeMap;

use super::ByteRate;
use crate::RuleIndex;

/// Every limit on bytes. Rates are bytes a second, and quotas bytes a month.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub relay_rate: Option<u64>,
    pub relay_quota: Option<u64>,
    /// For every tenant that `tenants` does not name. Its key rate is also that of keys with no tenant.
    pub each_tenant: TenantRules,
    pub tenants: BTreeMap<String, TenantRules>,
    /// For the keys that a selector matches, besides their tenant's. A key rate here replaces the tenant's.
    pub groups: RuleIndex<TenantRules>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TenantRules {
    pub key_rate: Option<ByteRate>,
    pub rate: Option<u64>,
    pub quota: Option<u64>,
}

impl Rules {
    pub fn of(&self, tenant: &str) -> TenantRules {
        self.tenants.get(tenant).copied().unwrap_or(self.each_tenant)
    }

    pub fn has_quota(&self) -> bool {
        self.relay_quota.is_some() || self.any_tenant(|rules| rules.quota.is_some())
    }

    pub(super) fn limit_anything(&self) -> bool {
        self.relay_rate.or(self.relay_quota).is_some()
            || self.any_tenant(|rules| *rules != TenantRules::default())
    }

    fn any_tenant(&self, test: impl Fn(&TenantRules) -> bool) -> bool {
        let groups = self.groups.iter().map(|(_, rules)| rules);
        self.tenants.values().chain([&self.each_tenant]).chain(groups).any(test)
    }
}
