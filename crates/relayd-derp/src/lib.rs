//! The DERP server's logic, with no socket, clock or thread. Not a public API.
//!
//! A [`Sender`] turns one client's bytes into [`Parcel`]s, and each parcel joins its receiver's
//! [`SendQueue`].

#[cfg(test)]
mod fuzz;
pub mod login;
mod mesh;
mod parcel;
mod queue;
mod reasons;
mod sender;
mod wakeups;
mod websocket;

pub use mesh::{Marked, Watcher};
pub use parcel::{Command, Lane, Outbox, PacketCount, Parcel, Pong};
pub use queue::{
    Backlog, Burst, Holds, LIGHT_FLOW_BYTES, MIN_BURST_BYTES, QueueMemory, SendQueue, UNSENT_BYTES,
};
pub use reasons::{Close, Counters, Discard, Discards};
pub use sender::{Decoder, Sender, Turn};
pub use wakeups::{Affinity, MOVE_WINDOW, Moderation, Move, Wakeup};
pub use websocket::WebSocket;
