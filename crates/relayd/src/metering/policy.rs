use relayd_sessions::metering::{Flow, Rules, TenantRules, Usage};

use super::{TenantLimits, store};
use crate::Error;
use crate::builder::Settings;
use crate::error::invalid;
use crate::identity::StateDir;

/// Limits that have been checked, so that putting them in force cannot fail.
pub(crate) struct Policy {
    pub(super) rules: Rules,
    pub(super) connections: Option<Flow>,
    /// Where usage is kept and what was found there, if there is a quota.
    pub(super) stored: Option<(StateDir, Usage)>,
}

impl Policy {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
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
            Some((rate, burst)) if rate >= 0.0 => Some(Flow { rate, burst: burst as f64 }),
            Some((rate, _)) => {
                return Err(invalid(format!(
                    "the connection rate is {rate}; give a number of connections a second"
                )));
            }
        };
        let stored = match &settings.state_dir {
            Some(path) if rules.has_quota() => {
                let state = StateDir::open(path)?;
                let usage = store::load(&state)?;
                Some((state, usage))
            }
            _ => None,
        };
        Ok(Self { rules, connections, stored })
    }
}

fn tenant_rules(own: &TenantLimits, default: &TenantLimits, whose: &str) -> Result<TenantRules, Error> {
    let (key_rate, burst) = own.key_rate.or(default.key_rate).unwrap_or((u64::MAX, 0));
    let key_rate = amount(Some(key_rate), &format!("the key rate{whose}"))?;
    Ok(TenantRules {
        key_rate: key_rate.map(|rate| Flow::of_bytes(rate as f64, burst as f64)),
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
