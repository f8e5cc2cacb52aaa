//! Sizes and byte rates, as people write them.

use std::time::Duration;

use relayd::PinCpus;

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

// Lengths of time as Go writes them, such as `1m30s`.

pub fn parse(text: &str) -> Result<Duration, &'static str> {
    read(text.trim()).ok_or("expected a time with its unit, such as 500ms, 15s or 1h30m, or 0")
}

fn read(text: &str) -> Option<Duration> {
    let is_digit = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text.strip_prefix('+').unwrap_or(text);
    if rest == "0" {
        return Some(Duration::ZERO);
    }
    let mut total = Duration::ZERO;
    loop {
        let (number, after) = rest.split_at(rest.find(|c| !is_digit(c))?);
        let (unit, after) = after.split_at(after.find(is_digit).unwrap_or(after.len()));
        let seconds = match unit {
            "ns" => 1e-9,
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
            "ms" => 1e-3,
            "s" => 1.0,
            "m" => 60.0,
            "h" => 3600.0,
            _ => return None,
        };
        total =
            total.checked_add(Duration::try_from_secs_f64(number.parse::<f64>().ok()? * seconds).ok()?)?;
        if after.is_empty() {
            return Some(total);
        }
        rest = after;
    }
}

// The value of `--pin-cpus`.

pub fn parse_cpus(text: &str) -> Result<PinCpus, String> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (first.trim().parse::<u16>().ok()?, last.trim().parse::<u16>().ok()?);
        (first <= last).then_some(usize::from(first)..=usize::from(last))
    };
    match text.trim().to_lowercase().as_str() {
        "auto" => Ok(PinCpus::Auto),
        "off" => Ok(PinCpus::Off),
        list => {
            let ranges: Option<Vec<_>> = list.split(',').map(range).collect();
            let ranges = ranges.ok_or("expected auto, off, or CPU numbers such as 0,2-3")?;
            Ok(PinCpus::List(ranges.into_iter().flatten().collect()))
        }
    }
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
                crate::values::amount::parse(text).is_err() || text.contains(|c: char| c.is_ascii_digit())
            );
            assert!(
                text.parse::<crate::values::address::Listen>().is_err()
                    || crate::values::amount::parse_cpus(text).is_err()
                    || !text.contains(':')
            );
        });
    }
}

#[cfg(test)]
mod duration_tests {
    use super::*;

    #[test]
    fn reads_what_go_reads() {
        for (text, micros) in [("0", 0), ("10m0s", 600_000_000), ("+1.5s", 1_500_000), (".5ms2µs", 502)] {
            assert_eq!(parse(text), Ok(Duration::from_micros(micros)), "{text}");
        }
        for wrong in ["", "15", "s", ".s", "1d", "1s2", "-1s", "1 s", "1é", "99999999999999999999999h"] {
            assert!(parse(wrong).is_err(), "{wrong}");
        }
    }
}

#[cfg(test)]
mod cpus_tests {
    use super::*;

    #[test]
    fn cpus_are_written_as_for_taskset() {
        assert_eq!(parse_cpus("5, 0-2"), Ok(PinCpus::List(vec![5, 0, 1, 2])));
        assert_eq!(parse_cpus("Off"), Ok(PinCpus::Off));
        for wrong in ["", "1,", "3-1", "-1", "0-99999999999", "all"] {
            assert!(parse_cpus(wrong).is_err(), "{wrong}");
        }
    }
}
