//! Small text files, as editors save them.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use relayd::Home;
use relayd_common::limits::operator::CONFIG_FILE_BYTES;

pub fn read(path: &Path) -> Result<String, String> {
    relayd_common::text::read(path, CONFIG_FILE_BYTES)
}

// Environment variables.

/// Secrets have no flag, because any user can read a command line.
pub const ADMIN_TOKEN_VARIABLE: &str = "RELAYD_ADMIN_TOKEN";

/// An empty variable counts as unset, as templates and compose files leave them.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

// The value of `--home`, which follows `getHomeHandler` in cmd/derper.

pub fn parse_home(text: &str) -> Result<Home, &'static str> {
    match text.trim().to_lowercase().as_str() {
        "" | "page" => Ok(Home::Page),
        "blank" => Ok(Home::Blank),
        url if url.starts_with("http://") || url.starts_with("https://") => {
            Ok(Home::Redirect(text.trim().to_owned()))
        }
        _ => Err("expected page, blank, or an http:// or https:// URL"),
    }
}
