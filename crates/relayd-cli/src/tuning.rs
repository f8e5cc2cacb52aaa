//! The values of `--pin-cpus` and `--udp-buffer`.

use relayd::PinCpus;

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

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.trim().to_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let unit = match unit.trim() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        _ => None,
    };
    let bytes = unit.and_then(|unit| number.parse::<usize>().ok()?.checked_mul(unit));
    bytes.ok_or("expected a whole number of bytes, KiB or MiB, such as 8MiB")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpus_are_written_as_for_taskset() {
        assert_eq!(parse_cpus("5, 0-2"), Ok(PinCpus::List(vec![5, 0, 1, 2])));
        assert_eq!(parse_cpus("Off"), Ok(PinCpus::Off));
        for wrong in ["", "1,", "3-1", "-1", "0-99999999999", "all"] {
            assert!(parse_cpus(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn sizes_take_binary_units() {
        assert_eq!(["212992", "208k", "8 MiB"].map(parse_size), [Ok(212_992), Ok(212_992), Ok(8 << 20)]);
        for wrong in ["", "M", "1.5M", "-1", "8é", "99999999999999999M"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
