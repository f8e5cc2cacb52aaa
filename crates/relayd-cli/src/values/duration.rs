//! Lengths of time as Go writes them, such as `1m30s`.

use std::time::Duration;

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

#[cfg(test)]
mod tests {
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
