//! UDP in batches: `recvmmsg` with GRO in, and `sendmmsg` with GSO out of the same buffers.
//!
//! Both drivers run it by readiness, because `tokio-uring` returns no control messages.

mod header;
mod overflow;
mod receive;
mod send;
mod slots;
mod socket;
#[cfg(test)]
mod tests;

pub use overflow::Overflows;
pub use receive::{Receiver, Train};
pub use send::{Sender, Sending};
pub use socket::{BatchSocket, SocketOptions, bind_group};

relayd_common::reasons! {
    /// Why a datagram was lost on its way in or out.
    pub enum IoDrop {
        /// Larger than the service accepts, or the kernel failed to hand it over.
        Unreadable = "unreadable",
        SendBufferFull = "send_buffer_full",
        /// The kernel refused it, such as for want of a route.
        SendFailed = "send_failed",
    }
}
