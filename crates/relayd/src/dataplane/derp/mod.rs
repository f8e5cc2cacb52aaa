//! Logged-in DERP connections: what every thread shares in [`server`], and one shard's part in [`shard`].

mod connection;
mod local;
mod mailbox;
mod server;
mod shard;

pub(crate) use self::mailbox::{Arrival, UplinkOwner};
pub(crate) use self::server::{Derp, DerpCounts};
pub(crate) use self::shard::serve_shard;
