//! Numbers and tables for a terminal.

pub use relayd_command::table::{or_dash, short_key, table};
pub use relayd_common::text::duration;

pub fn size(bytes: u64) -> String {
    scaled(bytes as f64, "B")
}

pub fn rate(bytes_per_second: f64) -> String {
    scaled(8.0 * bytes_per_second, "bit/s")
}

fn scaled(value: f64, unit: &str) -> String {
    match (value.max(1.0).log10() as usize / 3).min(5) {
        0 => format!("{value:.0} {unit}"),
        power => format!("{:.1} {}{unit}", value / 1000_f64.powi(power as i32), &"kMGTP"[power - 1..power]),
    }
}

pub fn sparkline(values: &[f64]) -> String {
    const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let peak = values.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    values.iter().map(|value| BARS[((value / peak * 7.0).ceil() as usize).min(7)]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_get_units_and_cells_stay_on_their_line() {
        assert_eq!(
            [size(0), size(999), size(1500), rate(12.5e6)],
            ["0 B", "999 B", "1.5 kB", "100.0 Mbit/s"]
        );
        assert_eq!(sparkline(&[0.0, 1.0, 50.0, 100.0]), "▁▂▅█");
        let rows = [["a\n\u{1b}[2J".to_owned(), "1".to_owned()]];
        assert_eq!(table("T", Some(["NAME", "N"]), rows), "T\n  NAME          N\n  a\\n\\u{1b}[2J  1\n\n");
    }
}
