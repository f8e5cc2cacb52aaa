//! The DERP server's logic, with no socket, clock or thread. Not a public API.
//!
//! A [`Sender`] turns one client's bytes into [`Parcel`]s, and each parcel joins its receiver's
//! [`SendQueue`].

mod affinity;
mod decoder;
#[cfg(test)]
mod fuzz;
mod hold;
pub mod login;
mod mesh;
mod moderation;
mod parcel;
mod presence;
mod queue;
mod reasons;
mod sender;
mod websocket;

pub use affinity::{Affinity, Move};
pub use decoder::Decoder;
pub use hold::Holds;
pub use moderation::{Moderation, Wakeup};
pub use parcel::{Command, Lane, Outbox, PacketCount, Parcel};
pub use presence::{Marked, Watcher};
pub use queue::{Backlog, Burst, QueueMemory, SendQueue};
pub use reasons::{Close, Counters, Discard, Discards};
pub use sender::{Sender, Turn};
pub use websocket::WebSocket;
