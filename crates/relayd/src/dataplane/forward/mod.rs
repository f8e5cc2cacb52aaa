//! A forwarded port: each client reaches one target through a socket of its own.
//!
//! [`port`] binds it, and [`target`] keeps the target's addresses. In [`shard`] a client's first datagram opens a socket, and
//! the target's answer makes it a [`session`], which outlives the process.

mod port;
mod session;
mod shard;
mod target;

pub(crate) use self::port::{Forward, NAME};
