use relayd_sessions::metering::{ByteRate, Rules, Usage};

use super::store;
use crate::Error;
use crate::base::state_dir::StateDir;
use crate::config::{MeteringOptions, StateOptions};

/// Limits whose files have been read, so that putting them in force cannot fail.
pub(crate) struct Policy {
    pub(super) rules: Rules,
    pub(super) connections: Option<ByteRate>,
    /// Where usage is kept and what was found there, if there is a quota.
    pub(super) stored: Option<(StateDir, Usage)>,
}

impl Policy {
    pub fn load(options: &MeteringOptions, storage: &StateOptions) -> Result<Self, Error> {
        let state = if options.rules.has_quota() { StateDir::of(storage)? } else { None };
        let stored = state.map(|state| store::load(&state).map(|usage| (state, usage))).transpose()?;
        Ok(Self { rules: options.rules.clone(), connections: options.connections, stored })
    }
}
