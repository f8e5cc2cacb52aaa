//! UDP in batches: `recvmmsg` with GRO in, and `sendmmsg` with GSO out of the same buffers.
//!
//! Both drivers run it by readiness, because `tokio-uring` returns no control messages.

mod header;
mod receive;
mod send;
mod socket;
#[cfg(test)]
mod tests;

pub use self::receive::{Overflows, Receiver, Train};
pub use self::send::{Sender, Sending};
pub use self::socket::{BatchSocket, IoDrop, SocketOptions, bind_group};
