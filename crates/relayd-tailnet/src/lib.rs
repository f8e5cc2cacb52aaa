//! Joins a tailnet as a node and follows its netmap. Knows nothing of the data plane, and is not a public API.

mod auth_key;
mod control;
mod deletion;
mod expiry;
mod fault;
mod frames;
mod grant;
mod health;
mod lock;
mod map_request;
mod message;
mod netmap;
mod noise;
mod oauth;
mod ping;
mod region;
mod register;
mod report;
mod retry_after;
mod session;
mod store;
mod suite;
mod tailnet;
#[cfg(test)]
mod tests;
mod web;

pub use frames::read_netmap;
pub use grant::{DISABLED_ADVICE, GRANT_ADVICE};
pub use netmap::{Denial, Netmap};
pub use region::{DerpNode, Region};
pub use store::Store;
pub use tailnet::{Config, DEFAULT_CONTROL_URL, Status, Tailnet};

/// The version of the control protocol that this node claims, which is that of Tailscale 1.106. Clients use a relay
/// from 121 on, and Headscale serves only the last ten releases. Before raising it, read what each step promises at
/// `tailcfg.CurrentCapabilityVersion`.
const CAPABILITY_VERSION: u16 = 152;
