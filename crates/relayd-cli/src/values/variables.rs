//! Environment variables.

use std::env;
use std::ffi::OsString;

/// Secrets have no flag, because any user can read a command line.
pub const ADMIN_TOKEN_VARIABLE: &str = "RELAYD_ADMIN_TOKEN";

/// An empty variable counts as unset, as templates and compose files leave them.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}
