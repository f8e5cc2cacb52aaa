//! The DERP server's key: in derper's key file, or in the state directory.

use std::path::Path;

use relayd_wire::key::SecretKey;
use serde_json::Value;

use crate::Error;
use crate::base::state_dir::StateDir;
use crate::config::StateOptions;

const STATE_FILE: &str = "derp.key";
const LOSS: &str = "a new server key";

pub(super) fn load_or_make(
    key_file: Option<&Path>,
    options: &StateOptions,
    state: Option<&StateDir>,
) -> Result<SecretKey, Error> {
    let fresh = || SecretKey::generate().expose_text();
    if let Some(path) = key_file {
        let (directory, name) = StateDir::holding(path)?;
        let directory = directory.under(options);
        let text =
            directory.read_or_create(name, || Ok(format!("{{\n\t\"PrivateKey\": \"{}\"\n}}\n", fresh())))?;
        let cause = r#"it should hold {"PrivateKey": "privkey:<hex>"}"#;
        return parse_derper(&text).ok_or_else(|| directory.damaged(name, cause, LOSS));
    }
    let Some(state) = state else { return Ok(SecretKey::generate()) };
    let text = state.read_or_create(STATE_FILE, || Ok(fresh() + "\n"))?;
    text.parse().map_err(|cause| state.damaged(STATE_FILE, cause, LOSS))
}

/// Go matches field names in any letter case.
fn parse_derper(text: &str) -> Option<SecretKey> {
    let file: Value = serde_json::from_str(text).ok()?;
    let (_, key) = file.as_object()?.iter().find(|(name, _)| name.eq_ignore_ascii_case("PrivateKey"))?;
    key.as_str()?.parse().ok()
}
