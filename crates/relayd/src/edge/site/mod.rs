//! The pages that an operator chooses: the home page, bootstrap DNS and derper's metrics.

mod access;
mod bootstrap;
mod pages;

use relayd_common::Counter;

pub(crate) use self::bootstrap::Bootstrap;
pub(crate) use self::pages::Pages;

/// Requests to speak DERP, whether or not a login followed.
#[derive(Default)]
pub(crate) struct Upgrades {
    pub all: Counter,
    pub websocket: Counter,
}
