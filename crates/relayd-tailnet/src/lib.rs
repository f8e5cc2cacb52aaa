//! Joins a tailnet as a node and follows its netmap. Knows nothing of the data plane, and is not a public API.

mod auth_key;
mod config;
mod control;
mod fault;
mod frames;
mod go_json;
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
mod session;
mod store;
mod tailnet;
#[cfg(test)]
mod tests;

pub use config::{Config, DEFAULT_CONTROL_URL};
pub use frames::read_netmap;
pub use grant::{DISABLED_ADVICE, GRANT_ADVICE};
pub use netmap::{Denial, Netmap};
pub use region::{DerpNode, Region};
pub use store::Store;
pub use tailnet::{Census, Status, Tailnet};
