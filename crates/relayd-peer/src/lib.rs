//! The logic of the UDP peer relay and of STUN. No sockets, clocks or threads. Not a public API.

mod forwarder;
mod handshake;
mod secrets;
mod stun;
mod verdict;

pub use forwarder::Forwarder;
pub use handshake::Binder;
pub use secrets::Claim;
pub use stun::{StunDrop, StunServer};
pub use verdict::{PeerDrop, Verdict};
