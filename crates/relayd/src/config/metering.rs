use relayd_sessions::metering::{ByteRate, Rules, TenantRules};

use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, TenantLimits};

pub(crate) struct MeteringOptions {
    pub rules: Rules,
    /// New connections a second.
    pub connections: Option<ByteRate>,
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
        let connections = match limits.connection_rate {
            None | Some((f64::INFINITY, _)) => None,
            Some((rate, burst)) if rate >= 0.0 => Some(ByteRate { rate, burst: burst as f64 }),
            Some((rate, _)) => {
                return Err(invalid(format!(
                    "the connection rate is {rate}; give a number of connections a second"
                )));
            }
        };
        Ok(Self { rules, connections })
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
