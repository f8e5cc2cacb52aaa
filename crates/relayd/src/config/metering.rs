use relayd_common::limits::metering::MACHINE_RULES;
use relayd_sessions::Selector;
use relayd_sessions::metering::{ByteRate, Rules, TenantRules};

use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, TenantLimits};

pub(crate) struct MeteringOptions {
    pub rules: Rules,
    /// New connections a second.
    pub connections: Option<ByteRate>,
    pub blocked: Vec<Selector>,
}

impl MeteringOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        let limits = &settings.limits;
        let mut rules = Rules {
            relay_rate: amount(limits.relay_rate, "the relay's rate")?,
            relay_quota: amount(limits.monthly_quota, "the monthly quota")?,
            each_tenant: tenant_rules(&limits.each_tenant, &limits.each_tenant, "")?,
            ..Rules::default()
        };
        for (name, own) in &limits.tenants {
            rules
                .tenants
                .insert(name.clone(), tenant_rules(own, &limits.each_tenant, &format!(" of {name:?}"))?);
        }
        if limits.machines.len() + limits.blocked.len() > MACHINE_RULES {
            return Err(invalid(format!(
                "keep at most {MACHINE_RULES} limits and blocks; go by user or tag"
            )));
        }
        let mut groups = Vec::new();
        for (who, own) in &limits.machines {
            let selector: Selector = who.parse().map_err(|problem| invalid(format!("a limit: {problem}")))?;
            if groups.iter().any(|(earlier, _)| *earlier == selector) {
                return Err(invalid(format!("{selector} has two limits; merge them")));
            }
            let mut group = tenant_rules(own, &TenantLimits::new(), &format!(" of {selector}"))?;
            // Lifting a key rate takes a value, since none means the tenant's.
            group.key_rate = group.key_rate.or(own.key_rate.map(|_| ByteRate::of_bytes(f64::MAX, f64::MAX)));
            groups.push((selector, group));
        }
        rules.groups = groups.into_iter().collect();
        let block = |who: &String| who.parse().map_err(|problem| invalid(format!("block: {problem}")));
        let blocked = limits.blocked.iter().map(block).collect::<Result<_, _>>()?;
        let connections = match limits.connection_rate {
            None | Some((f64::INFINITY, _)) => None,
            Some((rate, burst)) if rate >= 0.0 => Some(ByteRate { rate, burst: burst as f64 }),
            Some((rate, _)) => {
                return Err(invalid(format!(
                    "the connection rate is {rate}; give a number of connections a second"
                )));
            }
        };
        Ok(Self { rules, connections, blocked })
    }
}

fn tenant_rules(own: &TenantLimits, default: &TenantLimits, whose: &str) -> Result<TenantRules, Error> {
    let (key_rate, burst) = own.key_rate.or(default.key_rate).unwrap_or((u64::MAX, 0));
    let key_rate = amount(Some(key_rate), &format!("the key rate{whose}"))?;
    Ok(TenantRules {
        key_rate: key_rate.map(|rate| ByteRate::of_bytes(rate as f64, burst as f64)),
        rate: amount(own.rate.or(default.rate), &format!("the tenant rate{whose}"))?,
        quota: amount(
            own.monthly_quota.or(default.monthly_quota),
            &format!("the tenant's monthly quota{whose}"),
        )?,
    })
}

/// Some programs read zero as no limit and others as no traffic, so it is not guessed at.
fn amount(bytes: Option<u64>, what: &str) -> Result<Option<u64>, Error> {
    match bytes {
        Some(0) => Err(invalid(format!("{what} is 0; give at least one byte, or leave it out for no limit"))),
        _ => Ok(bytes.filter(|&bytes| bytes != u64::MAX)),
    }
}
