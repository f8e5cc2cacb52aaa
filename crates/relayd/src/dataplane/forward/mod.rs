//! A forwarded port: each client reaches one target through a socket of its own.

mod port;
mod shard;
mod target;

pub(super) use self::port::{Forward, NAME};
