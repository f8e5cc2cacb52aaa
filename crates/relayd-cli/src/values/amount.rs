//! Sizes and byte rates, as people write them.

/// What the library takes for no limit.
pub const OFF: u64 = u64::MAX;

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let bytes = scaled(&text.trim().to_lowercase(), false).and_then(|bytes| usize::try_from(bytes).ok());
    bytes.ok_or("expected a size such as 512KiB, 8MiB or 1.5TB")
}

pub fn parse_quota(text: &str) -> Result<u64, &'static str> {
    limit(text, |text| {
        scaled(&text.to_lowercase(), false).ok_or("expected a size such as 500GB or 1TiB, or off")
    })
}

/// Bytes a second.
pub fn parse_rate(text: &str) -> Result<u64, &'static str> {
    limit(text, |text| {
        let text = text.strip_suffix("/s").unwrap_or(text).replace("Bps", "B");
        if text.ends_with('b') && !text.ends_with("ib") {
            return Err("that could be bits or bytes; write it as in 80Mbit or 10MB");
        }
        let text = text.to_lowercase();
        let bits = ["bits", "bit", "bps"].iter().find_map(|unit| text.strip_suffix(unit));
        scaled(bits.unwrap_or(&text), bits.is_some()).ok_or("expected a rate such as 10MB or 80Mbit, or off")
    })
}

fn limit(text: &str, parse: impl Fn(&str) -> Result<u64, &'static str>) -> Result<u64, &'static str> {
    match text.trim() {
        text if text.eq_ignore_ascii_case("off") => Ok(OFF),
        text if parse(text) == Ok(0) => Err("expected at least one byte, or off for no limit"),
        text => parse(text),
    }
}

/// The bytes in lower-case text such as `1.5 gb`. As for `dd`, a bare `k` is 1024 and `kb` is 1000.
fn scaled(text: &str, is_bits: bool) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(|c| !matches!(c, '0'..='9' | '.')).unwrap_or(text.len()));
    let unit = unit.trim();
    let power = ["k", "m", "g", "t", "p"].iter().position(|prefix| unit.starts_with(prefix));
    let base: f64 = match (&unit[usize::from(power.is_some())..], is_bits) {
        ("", true) | ("b", false) => 1000.0,
        ("", false) => 1024.0,
        ("i", _) | ("ib", false) if power.is_some() => 1024.0,
        _ => return None,
    };
    let amount = number.parse::<f64>().ok()? * base.powi(power.map_or(0, |power| power as i32 + 1));
    let bytes = if is_bits { amount / 8.0 } else { amount };
    (bytes < OFF as f64).then_some(bytes.round() as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        assert_eq!(
            ["212992", "208k", "8 MiB", "1.5mb"].map(parse_size),
            [212_992, 212_992, 8 << 20, 1_500_000].map(Ok)
        );
        assert_eq!(["1TiB", "500GB", "Off"].map(parse_quota), [1 << 40, 500_000_000_000, OFF].map(Ok));
        for wrong in ["", "M", "1,5M", "1.2.3", "-1", "8é", "1ib", "8Mbit", "99999999999999999M"] {
            assert!(parse_size(wrong).is_err() && parse_quota(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn rates_are_bits_or_bytes_and_never_a_guess() {
        for same in ["10MB", "10 MB/s", "10MBps", "80Mbit", "80 mbit/s", "80Mbps", "0.08Gbit", "10000000"] {
            assert_eq!(parse_rate(same), Ok(10_000_000), "{same}");
        }
        for wrong in ["80Mb", "80Mb/s", "10mb", "0", "1bit", "10MB/min", "fast"] {
            assert!(parse_rate(wrong).is_err(), "{wrong}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn amounts_times_and_addresses() {
        relayd_fuzz::text(&["80 Mbit/s", "1.5TiB", "off", "1h2.5µs", ":443", "0,2-3"], |text| {
            assert!(parse_rate(text) != Ok(0) && parse_quota(text) != Ok(0));
            assert!(
                parse_size(text).ok().is_none_or(|bytes| bytes == 0 || parse_quota(text) == Ok(bytes as u64))
            );
            assert!(
                crate::values::duration::parse(text).is_err() || text.contains(|c: char| c.is_ascii_digit())
            );
            assert!(
                text.parse::<crate::values::address::Listen>().is_err()
                    || crate::values::cpus::parse_cpus(text).is_err()
                    || !text.contains(':')
            );
        });
    }
}
