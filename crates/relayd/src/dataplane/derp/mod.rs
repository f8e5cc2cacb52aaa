//! Logged-in DERP connections.
//!
//! 1. [`server`] places a client on a shard, and holds what all threads share.
//! 2. [`shard`] adopts it and starts its task, which is in [`connection`].
//! 3. The task reads, and [`shard`] takes its parcels to their receivers: at once, or through another shard's [`mailbox`].
//! 4. The receiver's task writes them. [`local`] has the buffers and the backpressure that one shard's connections share.
//!
//! What the peer relay bridges joins at step 3, by the [`entrance`].

mod connection;
mod entrance;
mod local;
mod mailbox;
mod server;
mod shard;

pub(crate) use self::entrance::Entrance;
pub(crate) use self::mailbox::{Arrival, UplinkOwner};
pub(crate) use self::server::{Derp, DerpCounts};
pub(crate) use self::shard::serve_shard;
