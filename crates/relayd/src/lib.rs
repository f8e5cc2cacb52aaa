//! An embeddable relay for machines that cannot reach each other directly: Tailscale's DERP, STUN and
//! the UDP peer relay, for unmodified clients.
//!
//! ```
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let relay = relayd::Relay::builder().derp("127.0.0.1:0".parse()?).start()?;
//! println!("DERP on {:?}", relay.addresses().derp);
//! relay.shutdown();
//! # Ok(())
//! # }
//! ```
//!
//! A relay runs on threads of its own, so the program around it needs no async runtime and may have any. If one of
//! those threads panics the process aborts, since the relay would otherwise look healthy and carry nothing.
//!
//! States and reasons are the same strings as in the metrics and the log. Later releases may add to them.

#![warn(missing_docs)]

// Each layer imports only those before it, and a test holds that.
mod api;
mod config;

mod base;

mod dataplane;

mod control;

mod edge;

mod report;

mod builder;
mod flow_store;
mod relay;
mod services;
mod start;

pub use relayd_wire::key::{DiscoKey, NodeKey, ParseKeyError};
pub use relayd_wire::machine::Machine;
pub use relayd_wire::status::Link;

#[cfg(feature = "tailnet")]
pub use api::Tailnet;
pub use api::{
    Acme, Addresses, Applicant, Bridging, ClientSession, DerpMap, DerpMapFormat, DropCount, Endpoint,
    EndpointRecord, EndpointSession, EndpointSide, Error, ErrorKind, Event, Events, FlowSession,
    ForwardedPort, Home, HubMember, Io, KernelForwarding, Ktls, Limits, MachineUsage, MeshLink, MonthlyUsage,
    Pem, PinCpus, Problem, ProxyHeader, Reloaded, Sessions, Stats, TailnetSession, TenantLimits, Tls,
    Traffic, UdpOffload, Verdict,
};
pub use builder::Builder;
pub use relay::Relay;
