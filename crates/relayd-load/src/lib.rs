//! A load generator for any DERP server or peer relay, which checks every delivered byte. Not a public API.
//!
//! [`Load::derp`] or [`Load::peer_relay`] connects the clients, and [`Load::run`] sends the traffic, so a
//! caller can meter the relay over the traffic alone. All of it runs on the calling thread, which must not
//! be inside an async runtime.

mod bind;
mod derp;
mod error;
mod flow;
mod load;
mod payload;
mod report;
mod storm;
mod udp;
mod workload;

pub use bind::{Allocation, PeerPair, SOCKET_BYTES};
pub use error::Error;
pub use load::{Load, Receivers};
pub use report::{Delays, Report};
pub use storm::Storm;
pub use udp::{DatagramPair, Datagrams};
pub use workload::{Pace, Workload};
