//! `-rate-config` and the limit on new connections.

use std::path::Path;

use relayd::Limits;
use serde_json::{Map, Value};

use super::flags::Flags;
use crate::values::text;

/// derpserver's `minRateLimitTokenBucketSize`: the largest packet and its key. A smaller burst is raised to it.
const LEAST_BURST_BYTES: u64 = 65_536 + 32;

pub fn limits(flags: &Flags, tls: bool) -> Result<Limits, String> {
    let mut limits = Limits::new();
    if let Some(path) = flags.optional("rate-config") {
        let rate = client_rate(&text::read(Path::new(path))?)
            .map_err(|problem| format!("-rate-config {path}: {problem}"))?;
        if let Some((bytes_per_second, burst)) = rate {
            limits = limits.key_rate(bytes_per_second, burst);
        }
    }
    // derper's `rateLimitedListenAndServeTLS` limits only TLS. Each of the two flags defaults to no limit.
    if tls && flags.is_given("accept-connection-limit") && flags.is_given("accept-connection-burst") {
        let per_second = flags.text("accept-connection-limit").parse().unwrap_or(f64::INFINITY);
        let burst = flags.whole("accept-connection-burst").unwrap_or_default().max(0);
        limits = limits.connection_rate(per_second, burst.unsigned_abs());
    }
    Ok(limits)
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
