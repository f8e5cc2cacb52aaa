use relayd_common::limits::admission::TENANT_BYTES;
use relayd_common::limits::node::MAX_TAILNETS;
use relayd_common::tenant;

use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, Tailnet};

pub(super) fn parse(settings: &Settings) -> Result<Vec<Tailnet>, Error> {
    let tailnets = &settings.tailnets;
    if tailnets.len() > MAX_TAILNETS {
        return Err(invalid(format!("too many tailnets: configure at most {MAX_TAILNETS}")));
    }
    for (place, Tailnet { name, .. }) in tailnets.iter().enumerate() {
        if !tenant::is_name(name) {
            return Err(invalid(format!(
                "the tailnet name {name:?} needs 1 to {TENANT_BYTES} letters, digits, - or _"
            )));
        }
        if tailnets[..place].iter().any(|earlier| earlier.name.eq_ignore_ascii_case(name)) {
            return Err(invalid(format!("two tailnets are named {name:?}: give each its own name")));
        }
    }
    Ok(tailnets.clone())
}
