//! A load generator for any DERP server or peer relay, which checks every delivered byte. Not a public API.
//!
//! [`Load::derp`] or [`Load::peer_relay`] connects the clients, and [`Load::run`] sends the traffic, so a
//! caller can meter the relay over the traffic alone. All of it runs on the calling thread, which must not
//! be inside an async runtime.

mod bind;
mod derp;
mod flow;
mod load;
mod payload;
mod report;
mod storm;
mod udp;
mod workload;

pub use bind::{PeerPair, Rendezvous};
pub use load::{Load, Receivers};
pub use report::{Delays, Report};
pub use storm::Storm;
pub use udp::{DatagramPair, Datagrams};
pub use workload::{Pace, Workload};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{name} is {value}: choose from {least} to {most}")]
    Workload { name: &'static str, value: u128, least: u128, most: u128 },
    #[error(transparent)]
    Dial(#[from] relayd_dial::Error),
    #[error("cannot bind through {address}: {cause}. Check that it is a peer relay and that UDP reaches it.")]
    Bind { address: std::net::SocketAddr, cause: std::io::Error },
    #[error("the clients took over {0:?} to connect. Use fewer pairs.")]
    SlowToConnect(std::time::Duration),
    #[error("the load stopped: {0}")]
    Io(#[from] std::io::Error),
}
