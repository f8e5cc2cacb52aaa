//! The rates and quotas that go by machine, user or tag.

use super::TenantRules;
use super::grant::Grant;
use super::meter::Reading;
use super::share::SharedRate;
use super::tokens::ByteRate;
use crate::{Selector, Who};

/// The keys that one selector matches, which share its rate and its quota.
pub(super) struct Group {
    pub selector: Selector,
    pub rules: TenantRules,
    /// In this month.
    pub used: u64,
    pub rate: SharedRate,
}

impl Group {
    pub fn note(&mut self, who: &Who, reading: &Reading) {
        if self.selector.matches(who) {
            self.used = self.used.saturating_add(reading.billed);
            self.rate.note(reading.drawn, reading.demand);
        }
    }

    pub fn end_tick(&mut self, seconds: f64) -> (Selector, Grant) {
        let grant = Grant {
            key_rate: self.rules.key_rate,
            share: self.rate.divide(self.rules.rate, seconds),
            over_quota: self.rules.quota.is_some_and(|quota| self.used >= quota),
        };
        (self.selector.clone(), grant)
    }
}

/// Narrows a tenant's grant by each group that `who` is in.
pub(super) fn narrow(mut grant: Grant, groups: &[(Selector, Grant)], who: &Who) -> Grant {
    let mut key_rate: Option<ByteRate> = None;
    for (_, group) in groups.iter().filter(|(selector, _)| selector.matches(who)) {
        key_rate = key_rate.into_iter().chain(group.key_rate).min_by(|a, b| a.rate.total_cmp(&b.rate));
        grant.share = grant.share.min(group.share);
        grant.over_quota |= group.over_quota;
    }
    Grant { key_rate: key_rate.or(grant.key_rate), ..grant }
}
