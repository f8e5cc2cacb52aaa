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
    pub(super) state: Option<StateDir>,
}

impl Policy {
    pub fn load(options: &MeteringOptions, storage: &StateOptions) -> Result<Self, Error> {
        let state = StateDir::of(storage)?;
        let for_quota = state.clone().filter(|_| options.rules.has_quota());
        let stored = for_quota.map(|state| store::load(&state).map(|usage| (state, usage))).transpose()?;
        Ok(Self { rules: options.rules.clone(), connections: options.connections, stored, state })
    }
}
