//! What `/proc` says of this process.

use std::fs;

/// The unit of times in `/proc`, on every architecture that relayd builds for.
const TICKS_PER_SECOND: f64 = 100.0;

pub(crate) fn open_files() -> Option<f64> {
    Some(fs::read_dir("/proc/self/fd").ok()?.count() as f64)
}

pub(crate) fn file_limit() -> Option<f64> {
    number_after("/proc/self/limits", "Max open files")
}

/// `label` is that of a line of `/proc/self/status`, such as `VmRSS:`.
pub(crate) fn memory_bytes(label: &str) -> Option<f64> {
    number_after("/proc/self/status", label).map(|kibibytes| kibibytes * 1024.0)
}

pub(crate) fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // User and system time are fields 14 and 15. Field 2, the program's name, may hold spaces.
    let times = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    times.map(|ticks| ticks.parse::<f64>().ok()).sum::<Option<f64>>().map(|ticks| ticks / TICKS_PER_SECOND)
}

fn number_after(path: &str, label: &str) -> Option<f64> {
    let text = fs::read_to_string(path).ok()?;
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}
