//! The pages that an operator chooses: the home page, bootstrap DNS and derper's metrics.

mod access;
mod bootstrap;
mod pages;

use relayd_common::Counter;

pub(crate) use self::bootstrap::Bootstrap;
pub(crate) use self::pages::Pages;

/// What has come to the DERP listener.
#[derive(Default)]
pub(crate) struct Arrivals {
    pub connections: Counter,
    /// Over TLS 1.2 and 1.3.
    pub tls_requests: [Counter; 2],
    pub upgrades: Counter,
    pub websockets: Counter,
    /// Logins of a key that was connected already.
    pub duplicates: Counter,
}
