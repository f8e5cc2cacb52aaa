//! Keeps the tables of `docs/limits.md` equal to the constants.

use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use relayd_common::Rate;

use crate::workspace::{self, Result};

/// Each module's comment, and each of its limits: the name, the value and the comment.
type Module<'a> = (&'a str, &'a [(&'a str, &'a dyn Limit, &'a str)]);
const MODULES: &[Module] = include!(concat!(env!("OUT_DIR"), "/limits.rs"));

const PAGE: &str = "docs/limits.md";
const MARK: &str = "<!-- `cargo xtask limits` writes the rest of this page. -->\n";

trait Limit {
    fn show(&self, is_bytes: bool) -> String;
}

macro_rules! whole_numbers {
    ($($number:ty),+) => { $(impl Limit for $number {
        fn show(&self, is_bytes: bool) -> String {
            let units = [("MiB", 1 << 20), ("KiB", 1 << 10), ("bytes", 1)];
            if is_bytes { in_units(*self as u128, &units) } else { grouped(*self as u128) }
        }
    })+ };
}
whole_numbers!(u8, u16, u32, u64, i32, usize);

impl Limit for f64 {
    fn show(&self, _: bool) -> String {
        self.to_string()
    }
}

impl Limit for Rate {
    fn show(&self, _: bool) -> String {
        self.to_string()
    }
}

impl Limit for Duration {
    fn show(&self, _: bool) -> String {
        if !self.subsec_micros().is_multiple_of(1000) {
            return format!("{} µs", grouped(self.as_micros()));
        }
        in_units(
            self.as_millis(),
            &[("d", 86_400_000), ("h", 3_600_000), ("min", 60_000), ("s", 1000), ("ms", 1)],
        )
    }
}

impl<T: Limit, const N: usize> Limit for [T; N] {
    fn show(&self, is_bytes: bool) -> String {
        self.each_ref().map(|limit| limit.show(is_bytes)).join(", ")
    }
}

impl Limit for RangeInclusive<usize> {
    fn show(&self, is_bytes: bool) -> String {
        format!("{} to {}", self.start().show(is_bytes), self.end().show(is_bytes))
    }
}

/// In the first unit that leaves no fraction.
fn in_units(value: u128, units: &[(&str, u128)]) -> String {
    let (name, size) = units.iter().find(|(_, size)| value.is_multiple_of(*size)).unwrap_or(&("", 1));
    format!("{} {name}", grouped(value / size))
}

fn grouped(value: u128) -> String {
    if value < 1000 { value.to_string() } else { format!("{},{:03}", grouped(value / 1000), value % 1000) }
}

fn render(page: &str) -> String {
    let mut text = format!("{}{MARK}", page.split(MARK).next().unwrap_or_default());
    for (about, limits) in MODULES {
        let (title, more) =
            about.split_once(". ").map_or((about.trim_end_matches('.'), String::new()), |(title, more)| {
                (title, format!("{more}\n\n"))
            });
        text += &format!("\n### {title}\n\n{more}| Limit | Value | What it bounds |\n| --- | --- | --- |\n");
        for (name, limit, comment) in *limits {
            let is_bytes = ["BYTES", "SIZES", "PAYLOAD"].iter().any(|word| name.contains(word));
            let comment = comment.replace("[`", "`").replace("`]", "`");
            text += &format!("| `{name}` | {} | {} |\n", limit.show(is_bytes), comment.trim_end_matches('.'));
        }
    }
    text
}

pub fn write_page() -> Result<()> {
    let path = workspace::root().join(PAGE);
    let written = fs::read_to_string(&path).and_then(|page| fs::write(&path, render(&page)));
    written.map_err(|error| format!("cannot rewrite {PAGE}: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_states_and_explains_every_limit() {
        let page = fs::read_to_string(workspace::root().join(PAGE)).unwrap();
        assert!(page == render(&page), "run `cargo xtask limits`");
        assert!(page.contains("| `QUEUE_BYTES` | 4 MiB |") && !page.contains("|  |"));
    }
}
