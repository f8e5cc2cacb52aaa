//! Usage and quotas in [`Stats`] and in the metrics.

use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::Metering;
use crate::Stats;

/// What the relay or one tenant has carried in this calendar month of UTC, while any limit on bytes was set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MonthlyUsage {
    /// Bytes charged.
    pub bytes: u64,
    /// Its quota in bytes, if it has one.
    pub quota: Option<u64>,
}

impl Metering {
    pub fn add_stats(&self, stats: &mut Stats) {
        let (rules, mut usage) = (self.limiter.rules(), self.limiter.usage());
        stats.usage = MonthlyUsage { bytes: usage.relay, quota: rules.relay_quota };
        for name in rules.tenants.keys() {
            usage.tenants.entry(name.clone()).or_default();
        }
        for (name, bytes) in usage.tenants {
            let quota = rules.of(&name).quota;
            stats.tenant_usage.insert(name, MonthlyUsage { bytes, quota });
        }
    }

    pub fn add_metrics(&self, stats: &Stats, registry: &mut Registry) {
        let relay = [(Vec::new(), &stats.usage)];
        let tenants = stats.tenant_usage.iter().map(|(name, usage)| (vec![("tenant", name.clone())], usage));
        for (prefix, whose, rows) in
            [("", "the relay", relay.to_vec()), ("tenant_", "a tenant", tenants.collect())]
        {
            let [used, quotas] = [(); 2].map(|()| Family::<Vec<(&str, String)>, Gauge>::default());
            let gauge = |bytes: u64| i64::try_from(bytes).unwrap_or(i64::MAX);
            for (labels, usage) in rows {
                used.get_or_create(&labels).set(gauge(usage.bytes));
                if let Some(quota) = usage.quota {
                    quotas.get_or_create(&labels).set(gauge(quota));
                }
            }
            registry.register(
                format!("{prefix}monthly_usage_bytes"),
                format!("What {whose} has carried this month"),
                used,
            );
            registry.register(
                format!("{prefix}monthly_quota_bytes"),
                format!("What {whose} may carry in a month"),
                quotas,
            );
        }
        for (name, help, count) in [
            ("derp_rate_pauses", "Times that a DERP sender was paused for its rate", &self.pauses),
            ("usage_save_failures", "Times that the month's usage could not be stored", &self.save_failures),
        ] {
            registry.register(name, help, ConstCounter::new(count.get()));
        }
    }
}
