//! The names of tenants.

use crate::limits::admission::TENANT_BYTES;

/// Letters, digits, `-` and `_`, so that a name is safe in a log, a label and a file's name.
pub fn is_name(text: &str) -> bool {
    (1..=TENANT_BYTES).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
}

/// Splits `[TENANT=]VALUE`. An `=` further into a URL or a path belongs to the value.
pub fn split(text: &str) -> (Option<&str>, &str) {
    match text.split_once('=') {
        Some((tenant, value)) if is_name(tenant.trim()) => (Some(tenant.trim()), value.trim_start()),
        _ => (None, text),
    }
}
