//! Plain public data. It imports nothing else of the crate.

mod acme;
mod addresses;
mod admission;
mod choices;
mod derp_map;
mod endpoint;
mod error;
mod event;
mod host;
mod limits;
mod problem;
mod reloaded;
mod sessions;
mod stats;
#[cfg(feature = "tailnet")]
mod tailnet;
mod usage;

pub use self::acme::Acme;
pub(crate) use self::acme::ExternalAccount;
pub use self::addresses::Addresses;
pub(crate) use self::admission::Hook;
pub use self::admission::{Applicant, Verdict};
pub use self::choices::{Home, Io, KernelForwarding, Ktls, Pem, PinCpus, ProxyHeader, Tls, UdpOffload};
pub use self::derp_map::{DerpMap, DerpMapFormat};
pub(crate) use self::derp_map::{MapOptions, Pinned};
pub use self::endpoint::{Endpoint, EndpointRecord, EndpointSession, EndpointSide};
pub use self::error::{Error, ErrorKind};
pub(crate) use self::error::{invalid, storage};
pub use self::event::{Event, Events};
pub(crate) use self::host::Host;
pub use self::limits::{Limits, TenantLimits};
pub use self::problem::Problem;
pub use self::reloaded::Reloaded;
pub use self::sessions::{
    ClientSession, FlowSession, ForwardedPort, HubMember, MeshLink, Sessions, TailnetSession,
};
pub use self::stats::{DropCount, MonthlyUsage, Stats, Traffic};
#[cfg(feature = "tailnet")]
pub use self::tailnet::Tailnet;
pub use self::usage::MachineUsage;
