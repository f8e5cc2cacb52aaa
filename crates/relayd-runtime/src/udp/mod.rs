//! UDP in batches: `recvmmsg` with GRO in, and `sendmmsg` with GSO out of the same buffers.
//!
//! Both drivers run it by readiness, because `tokio-uring` returns no control messages.

mod header;
mod overflow;
mod reasons;
mod receive;
mod send;
mod slots;
mod socket;
#[cfg(test)]
mod tests;

pub use overflow::Overflows;
pub use reasons::IoDrop;
pub use receive::{Receiver, Train};
pub use send::{Sender, Sending};
pub use socket::{BatchSocket, SocketOptions, bind_group};
