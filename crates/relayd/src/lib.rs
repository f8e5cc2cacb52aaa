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

mod admin;
mod admission;
mod allocator;
mod budget;
mod builder;
mod context;
mod derp;
mod derp_map;
mod error;
mod event;
mod front_door;
mod history;
mod host_and_port;
mod identity;
mod ktls;
mod mesh;
mod metering;
mod plain_http;
mod process;
mod relay;
mod reload;
mod session;
mod site;
mod start;
mod stats;
mod status;
#[cfg_attr(not(feature = "tailnet"), path = "tailnet/absent.rs")]
mod tailnet;
mod timeouts;
mod udp;
mod wireguard;

pub use admission::{Applicant, Verdict};
pub use builder::{Builder, Io, PinCpus, Tls};
pub use derp_map::{DerpMap, DerpMapFormat};
pub use error::{Error, ErrorKind};
pub use event::{Event, Events};
pub use front_door::ProxyHeader;
pub use history::EndpointRecord;
pub use identity::Acme;
pub use ktls::Ktls;
pub use mesh::MeshLink;
pub use metering::{Limits, MonthlyUsage, TenantLimits};
pub use relay::{Addresses, Relay};
pub use relayd_wire::key::{DiscoKey, NodeKey, ParseKeyError};
pub use session::{ClientSession, Sessions, TailnetSession};
pub use site::Home;
pub use stats::{DropCount, Stats, Traffic};
#[cfg(feature = "tailnet")]
pub use tailnet::Tailnet;
pub use udp::{Endpoint, EndpointSession, EndpointSide};
pub use wireguard::{ForwardedPort, HubMember};
