//! `-rate-config` and the limit on new connections.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use relayd::{Limits, TenantLimits};
use serde_json::{Map, Value};

use super::flags::Flags;
use crate::values::text;

/// derpserver's `minRateLimitTokenBucketSize`: the largest packet and its key. A smaller burst is raised to it.
const LEAST_BURST_BYTES: u64 = 65_536 + 32;

pub fn limits(flags: &Flags, tls: bool) -> Result<Limits, String> {
    let mut limits = Limits::new();
    if let Some(path) = flags.optional("rate-config") {
        let json = text::read(Path::new(path))?;
        let (rate, exempt) = client_rate(&json)
            .and_then(|rate| Ok((rate, exempt_addresses(&json)?)))
            .map_err(|problem| format!("-rate-config {path}: {problem}"))?;
        if let Some((bytes_per_second, burst)) = rate {
            limits = limits.key_rate(bytes_per_second, burst);
            let unlimited = TenantLimits::new().key_rate(u64::MAX, u64::MAX);
            limits =
                exempt.iter().fold(limits, |limits, ip| limits.machines(ip.to_string(), unlimited.clone()));
        }
    }
    // derper's `rateLimitedListenAndServeTLS` limits only TLS. Each of the two flags defaults to no limit.
    if tls && flags.is_given("accept-connection-limit") && flags.is_given("accept-connection-burst") {
        let per_second = flags.text("accept-connection-limit").parse().unwrap_or(f64::INFINITY).max(0.0);
        let burst = flags.whole("accept-connection-burst").unwrap_or_default().max(0);
        limits = limits.connection_rate(per_second, burst.unsigned_abs());
    }
    Ok(limits)
}

fn exempt_addresses(json: &str) -> Result<BTreeSet<IpAddr>, String> {
    let fields: Map<String, Value> = serde_json::from_str(json).unwrap_or_default();
    let listed =
        fields.into_iter().find(|(name, _)| name.eq_ignore_ascii_case("ExemptAddrs")).unwrap_or_default();
    let ips: Option<Vec<IpAddr>> =
        serde_json::from_value(listed.1).map_err(|_| "ExemptAddrs must be a list of IP addresses")?;
    Ok(ips.into_iter().flatten().map(|ip| ip.to_canonical()).collect())
}

/// Bytes a second and the burst, if there is a limit. As in derpserver's `LoadRateConfig`, the names may have
/// any letter case.
fn client_rate(json: &str) -> Result<Option<(u64, u64)>, String> {
    let fields: Option<Map<String, Value>> = serde_json::from_str(json).map_err(|cause| {
        format!("{cause}; expected JSON such as {{\"PerClientRateLimitBytesPerSec\": 1250000}}")
    })?;
    let mut rate = 0;
    let mut burst = 0;
    for (name, value) in fields.iter().flatten().filter(|(_, value)| !value.is_null()) {
        let number = || value.as_u64().ok_or_else(|| format!("{name} must be a whole number of bytes"));
        match name.to_ascii_lowercase().as_str() {
            "perclientratelimitbytespersec" => rate = number()?,
            "perclientrateburstbytes" => burst = number()?,
            "exemptaddrs" => {}
            _ => tracing::warn!("the field {name:?} of -rate-config has no effect, as in derper"),
        }
    }
    Ok((rate > 0).then_some((rate, burst.max(LEAST_BURST_BYTES))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_file_as_derper_does() {
        for (json, rate) in [
            ("{}", None),
            ("null", None),
            (r#"{"PerClientRateBurstBytes": 9, "PerClientRateLimitBytesPerSec": null}"#, None),
            (r#"{"perClientRateLimitBytesPerSec": 5, "Other": []}"#, Some((5, 65_568))),
            (r#"{"PerClientRateLimitBytesPerSec": 5, "PerClientRateBurstBytes": 70000}"#, Some((5, 70_000))),
        ] {
            assert_eq!(client_rate(json), Ok(rate), "{json}");
        }
        for wrong in
            ["", "[]", "{", r#"{"PerClientRateBurstBytes": -1}"#, r#"{"PerClientRateBurstBytes": "1"}"#]
        {
            assert!(client_rate(wrong).is_err(), "{wrong}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn flags_and_the_rate_config() {
        let json = r#"{"PerClientRateLimitBytesPerSec":1,"perclientrateburstbytes":2}"#;
        relayd_fuzz::text(&["-a :1 --stun=F -stun-port 0x_1f -tcp-user-timeout=-1.5s -- x", json], |text| {
            let words: Vec<_> = text.split(' ').map(String::from).collect();
            assert!(Flags::parse(&words).ok().is_none_or(|flags| flags.whole("stun-port").is_some()));
            assert!(
                client_rate(text)
                    .ok()
                    .flatten()
                    .is_none_or(|(rate, burst)| rate > 0 && burst >= LEAST_BURST_BYTES)
            );
        });
    }
}
