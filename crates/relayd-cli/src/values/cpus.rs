//! The value of `--pin-cpus`.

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
}
