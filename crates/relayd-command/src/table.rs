//! Tables for a terminal.

use std::fmt::Display;

use relayd_common::text::printable;

/// Nothing if there are no rows.
pub fn table<const N: usize>(
    title: &str,
    heads: Option<[&str; N]>,
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| printable(&cell))).collect();
    if rows.is_empty() {
        return String::new();
    }
    rows.splice(..0, heads.map(|heads| heads.map(String::from)));
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let line = |row: &[String; N]| {
        let cells: String = row.iter().zip(widths).map(|(cell, width)| format!("  {cell:<width$}")).collect();
        format!("{}\n", cells.trim_end())
    };
    format!("{}\n{}\n", printable(title), rows.iter().map(line).collect::<String>())
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Cuts a node key to a start that `relayd kick` takes, and leaves any other name whole.
pub fn short_key(name: &str) -> String {
    if name.starts_with("nodekey:") { name.chars().take(20).collect() } else { name.to_owned() }
}
