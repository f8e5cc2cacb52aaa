//! The logic of the UDP peer relay and of STUN. No sockets, clocks or threads. Not a public API.

mod forwarder;
mod handshake;
mod stun;

pub use forwarder::Forwarder;
pub use handshake::{BindAttempt, Binder, PeerDrop, Verdict};
pub use stun::{StunDrop, StunServer};
