//! Numbers and tables for a terminal.

pub use relayd_command::table::{or_dash, short_key, table};
pub use relayd_common::text::duration;
pub use relayd_common::text::{rate, size};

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
