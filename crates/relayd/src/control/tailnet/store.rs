use std::sync::Arc;

use relayd_common::limits::admin::STORED_NETMAP_BYTES;
use relayd_tailnet::Store;

use crate::base::state_dir::StateDir;

/// One tailnet's files in the state directory.
struct Files {
    state: StateDir,
    prefix: String,
}

pub(super) fn of_tailnet(state: StateDir, name: &str) -> Arc<dyn Store> {
    Arc::new(Files { state, prefix: format!("tailnet.{name}.") })
}

impl Store for Files {
    fn read(&self, name: &str) -> Result<Option<String>, String> {
        let name = format!("{}{name}", self.prefix);
        self.state.read_up_to(&name, STORED_NETMAP_BYTES).map_err(|error| error.to_string())
    }

    fn write(&self, name: &str, text: &str) -> Result<(), String> {
        self.state.replace(&format!("{}{name}", self.prefix), text).map_err(|error| error.to_string())
    }
}
