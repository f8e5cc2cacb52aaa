//! Joins a tailnet as a node and follows its netmap. Knows nothing of the data plane, and is not a public API.

mod control;
mod fault;
mod frames;
mod grant;
mod message;
mod netmap;
mod noise;
mod region;
mod register;
mod session;
mod store;
mod suite;
mod tailnet;
#[cfg(test)]
mod tests;

pub use frames::read_netmap;
pub use grant::GRANT_ADVICE;
pub use netmap::{Denial, Netmap};
pub use region::{DerpNode, Region};
pub use store::Store;
pub use tailnet::{Config, DEFAULT_CONTROL_URL, Status, Tailnet};

/// The version of the control protocol that this node claims. Clients use a relay from 121 on.
const CAPABILITY_VERSION: u16 = 130;
