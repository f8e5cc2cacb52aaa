//! Logged-in DERP connections: what every thread shares in [`server`], and one shard's part in [`shard`].

mod conn;
mod health;
mod local;
mod mailbox;
mod metered;
mod migrate;
mod moderate;
mod places;
mod pressure;
mod read;
mod server;
mod shard;
mod sweep;
mod tasks;
mod watchers;
mod write;

pub(crate) use self::mailbox::{Arrival, UplinkOwner};
pub(crate) use self::server::{Derp, DerpCounts};
pub(crate) use self::tasks::serve_shard;
