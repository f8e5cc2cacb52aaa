//! Plain public data. It imports nothing else of the crate.

mod choices;
mod derp_map;
mod error;
mod event;
mod limits;
mod sessions;
mod stats;
#[cfg(feature = "tailnet")]
mod tailnet;

pub use self::choices::{
    Acme, Applicant, Bridging, Home, Io, KernelForwarding, Ktls, Pem, PinCpus, ProxyHeader, Tls, UdpOffload,
    Verdict,
};
pub(crate) use self::choices::{ExternalAccount, Hook};
pub use self::derp_map::{DerpMap, DerpMapFormat};
pub(crate) use self::derp_map::{Host, MapOptions, Pinned};
pub use self::error::{Error, ErrorKind};
pub(crate) use self::error::{invalid, storage};
pub use self::event::{Event, Events};
pub use self::limits::{Limits, TenantLimits};
pub use self::sessions::{
    ClientSession, Endpoint, EndpointRecord, EndpointSession, EndpointSide, FlowSession, ForwardedPort,
    HubMember, MeshLink, Sessions, TailnetSession,
};
pub use self::stats::{Addresses, DropCount, MachineUsage, MonthlyUsage, Problem, Reloaded, Stats, Traffic};
#[cfg(feature = "tailnet")]
pub use self::tailnet::Tailnet;
