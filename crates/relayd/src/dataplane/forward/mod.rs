//! A forwarded port: each client reaches one target through a socket of its own.

mod port;
mod session;
mod shard;
mod target;

pub(crate) use self::port::{Forward, NAME};
