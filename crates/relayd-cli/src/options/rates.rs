//! The options for rates and quotas.

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser};
use relayd::{Limits, TenantLimits};

use crate::values::amount::{OFF, parse_quota, parse_rate, parse_size};

#[derive(Debug, Args)]
pub struct Rates {
    #[command(flatten)]
    key: KeyRate,

    /// What each tenant's keys may send together in a second
    #[arg(long, value_name = "RATE|off", value_parser = parse_rate)]
    tenant_rate: Option<u64>,

    /// What all keys may send together in a second
    #[arg(long, value_name = "RATE|off", value_parser = parse_rate)]
    relay_rate: Option<u64>,

    /// New connections that the DERP listener accepts in a second
    #[arg(long, value_name = "N|off", value_parser = parse_frequency)]
    connection_rate: Option<f64>,

    /// The same at once [default: one second's worth]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
    connection_burst: Option<u64>,

    /// What the relay carries in a calendar month of UTC, such as 1TiB
    #[arg(long, value_name = "SIZE|off", value_parser = parse_quota)]
    monthly_quota: Option<u64>,

    /// The same for each tenant
    #[arg(long, value_name = "SIZE|off", value_parser = parse_quota)]
    tenant_monthly_quota: Option<u64>,

    /// Keep out a machine's name, user:LOGIN, tag:TAG, a key or an IP address; may be repeated
    #[arg(long, value_name = "WHO", value_delimiter = ',')]
    block: Vec<String>,
    #[arg(skip)]
    pub tables: Vec<TenantTable>,
    #[arg(skip)]
    pub limit_tables: Vec<LimitTable>,
}

/// A `[[limit]]` of the config file.
#[derive(Debug, Parser)]
#[command(name = "limit")]
pub struct LimitTable {
    #[arg(long, required = true, value_parser = NonEmptyStringValueParser::new())]
    who: String,
    #[command(flatten)]
    key: KeyRate,
    #[arg(long, value_parser = parse_rate)]
    rate: Option<u64>,
    #[arg(long, value_parser = parse_quota)]
    monthly_quota: Option<u64>,
}

/// A `[[tenant]]` of the config file.
#[derive(Debug, Parser)]
#[command(name = "tenant")]
pub struct TenantTable {
    #[arg(long, required = true, value_parser = NonEmptyStringValueParser::new())]
    name: String,
    #[command(flatten)]
    key: KeyRate,
    #[arg(long, value_parser = parse_rate)]
    rate: Option<u64>,
    #[arg(long, value_parser = parse_quota)]
    monthly_quota: Option<u64>,
}

#[derive(Clone, Copy, Debug, Args)]
struct KeyRate {
    /// What each key may send in a second, such as 10MB or 80Mbit
    #[arg(long, value_name = "RATE|off", value_parser = parse_rate)]
    key_rate: Option<u64>,

    /// The same at once [default: one second's worth]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    key_burst: Option<usize>,
}

impl KeyRate {
    fn or(self, default: Self) -> Result<(u64, u64), String> {
        let Some(rate) = self.key_rate.or(default.key_rate) else {
            return self
                .key_burst
                .map_or(Ok((OFF, OFF)), |_| Err("key-burst needs a key-rate beside it".into()));
        };
        Ok((rate, self.key_burst.or(default.key_burst).map_or(rate, |bytes| bytes as u64)))
    }
}

impl Rates {
    pub fn limits(&self) -> Result<Limits, String> {
        let connection_rate = match (self.connection_rate, self.connection_burst) {
            (None, Some(_)) => return Err("connection-burst needs a connection-rate beside it".into()),
            (rate, _) => rate.unwrap_or(f64::INFINITY),
        };
        let (key_rate, key_burst) = self.key.or(self.key)?;
        let mut limits = Limits::new()
            .key_rate(key_rate, key_burst)
            .tenant_rate(self.tenant_rate.unwrap_or(OFF))
            .relay_rate(self.relay_rate.unwrap_or(OFF))
            .connection_rate(connection_rate, self.connection_burst.unwrap_or(connection_rate.ceil() as u64))
            .monthly_quota(self.monthly_quota.unwrap_or(OFF))
            .tenant_monthly_quota(self.tenant_monthly_quota.unwrap_or(OFF));
        for (place, TenantTable { name, key, rate, monthly_quota }) in self.tables.iter().enumerate() {
            if self.tables[..place].iter().any(|earlier| earlier.name == *name) {
                return Err(format!("two [[tenant]] tables are named {name:?}; merge them"));
            }
            let (key_rate, key_burst) =
                key.or(self.key).map_err(|problem| format!("[[tenant]] {name:?}: {problem}"))?;
            let own = TenantLimits::new().key_rate(key_rate, key_burst);
            let own = rate.iter().copied().fold(own, TenantLimits::rate);
            limits =
                limits.tenant(name, monthly_quota.iter().copied().fold(own, TenantLimits::monthly_quota));
        }
        for LimitTable { who, key, rate, monthly_quota } in &self.limit_tables {
            let mut own =
                TenantLimits::new().rate(rate.unwrap_or(OFF)).monthly_quota(monthly_quota.unwrap_or(OFF));
            let (key_rate, key_burst) =
                key.or(*key).map_err(|problem| format!("[[limit]] {who:?}: {problem}"))?;
            if key.key_rate.is_some() {
                own = own.key_rate(key_rate, key_burst);
            } else if rate.or(*monthly_quota).is_none() {
                return Err(format!(
                    "[[limit]] {who:?} limits nothing; give it a rate, a key-rate or a monthly-quota"
                ));
            }
            limits = limits.machines(who, own);
        }
        Ok(self.block.iter().fold(limits, Limits::block))
    }
}

fn parse_frequency(text: &str) -> Result<f64, &'static str> {
    match text.trim().trim_end_matches("/s").parse() {
        Ok(per_second) if per_second > 0.0 => Ok(per_second),
        _ if text.trim().eq_ignore_ascii_case("off") => Ok(f64::INFINITY),
        _ => Err("expected a number above 0, such as 200 or 0.5, or off"),
    }
}
