//! How both programs read a config file as people write it.

use std::path::{Path, PathBuf};

/// A key may have any letter case, and `_` for `-`.
pub fn spelling(key: &str) -> String {
    key.to_lowercase().replace('_', "-")
}

/// What to do about a fault in the syntax at this byte.
pub fn syntax_fix(source: &str, offset: usize) -> String {
    // Text pasted from a web page brings spaces and quotes that only look right.
    match source.get(offset..).and_then(|rest| rest.chars().next()) {
        Some(odd) if !odd.is_ascii() => format!("retype the character U+{:04X} in ASCII", u32::from(odd)),
        _ => "TOML wants key = \"value\", once for each key".to_owned(),
    }
}

/// A path in a file that lies in `directory`. It means the same wherever the program is started from.
pub fn resolve(path: &Path, directory: &Path) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => directory.join(path),
    }
}
