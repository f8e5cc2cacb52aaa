//! A tailnet's auth key, in every way that Tailscale's image takes one.

use std::path::Path;
use std::{env, fs};

use super::text::{self, variable};

/// In the order of containerboot's `configFromEnv`. An OAuth secret serves as a key.
const VARIABLES: [&str; 3] = ["TS_AUTHKEY", "TS_AUTH_KEY", "TS_CLIENT_SECRET"];
/// Ways to log in that Tailscale's image has, and relayd lacks.
const UNSUPPORTED: [&str; 2] = ["TS_ID_TOKEN", "TS_AUDIENCE"];

/// The key, and the variable that gave it. As for `tailscale up`, `file:` in front makes the rest a path.
pub fn from_variables() -> Result<Option<(&'static str, Option<String>)>, String> {
    let Some((name, value)) = VARIABLES.into_iter().find_map(|name| Some((name, variable(name)?))) else {
        return Ok(None);
    };
    let value = value.to_string_lossy();
    match value.trim_matches(is_wrapping).split_once(':') {
        Some(("file", path)) => read(Path::new(path)).map(|key| Some((name, key))),
        Some(("arn", _)) => Err(format!(
            "{name} names an AWS parameter, which relayd cannot fetch; give the key, or file:PATH"
        )),
        _ => Ok(clean(&value, name)?.map(|key| (name, Some(key)))),
    }
}

/// Names each variable that seems to hold a secret for relayd, and that it does not read.
pub fn warn_of_unused_secrets() {
    let used = VARIABLES.into_iter().find(|name| variable(name).is_some());
    for (name, value) in env::vars_os().filter(|(_, value)| !value.is_empty()) {
        let name = name.to_string_lossy();
        let is_named_so =
            ["TS_", "TAILSCALE_", "HEADSCALE_", "RELAYD_"].iter().any(|start| name.starts_with(start))
                && ["AUTHKEY", "AUTH_KEY", "CLIENT_SECRET", "MESH_KEY", "MESH_PSK"]
                    .iter()
                    .any(|part| name.contains(part))
                && !(name.starts_with("RELAYD_") && name.ends_with("_FILE"));
        let holds_key = ["tskey-auth-", "tskey-client-", "hskey-auth-"]
            .iter()
            .any(|start| value.to_string_lossy().starts_with(start));
        if used != Some(&name) && (is_named_so || holds_key || UNSUPPORTED.contains(&&*name)) {
            tracing::warn!(
                "the variable {name:?} is not used; give an auth key as TS_AUTHKEY, and a mesh key with mesh-key-file"
            );
        }
    }
}

fn is_wrapping(c: char) -> bool {
    c.is_whitespace() || relayd_common::text::is_invisible(c) || matches!(c, '"' | '\'')
}

/// A key is needed once, so its file may be gone or emptied by the next start.
pub fn read(path: &Path) -> Result<Option<String>, String> {
    let (key, lack) = match fs::exists(path) {
        Ok(false) if path.file_name().is_some_and(|name| looks_like_key(&name.to_string_lossy())) => {
            return Err("auth-key-file takes a path; put the key in a file or in TS_AUTHKEY".to_string());
        }
        Ok(false) => (None, "does not exist"),
        _ => (clean(&text::read(path)?, &path.display().to_string())?, "is empty"),
    };
    if key.is_none() {
        tracing::warn!(
            "the auth key file {} {lack}; a relay that has joined needs none, and any other waits for a login",
            path.display()
        );
    }
    Ok(key)
}

/// Tailscale's keys, and Headscale's new and old ones.
fn looks_like_key(text: &str) -> bool {
    text.starts_with("tskey-")
        || text.starts_with("hskey-")
        || (text.len() >= 48 && text.bytes().all(|c| c.is_ascii_hexdigit()))
}

/// The key without what editors and env files put around it. No message holds any of it.
fn clean(text: &str, source: &str) -> Result<Option<String>, String> {
    let key = text.trim_matches(is_wrapping);
    if !key.bytes().all(|c| c.is_ascii_graphic()) {
        return Err(format!("{source} holds more than an auth key; keep the key alone, on one line"));
    }
    Ok((!key.is_empty()).then(|| key.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_file_works_as_people_save_it() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (saved, key) in
            [("k-1", Some("k-1")), ("\u{feff} \"k-1\"\u{a0}\r\n\r\n", Some("k-1")), (" \r\n", None)]
        {
            fs::write(&file, saved).unwrap();
            assert_eq!(read(file.path()).unwrap().as_deref(), key);
        }
    }
}
