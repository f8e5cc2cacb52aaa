//! What every UDP service is made of: a [`UdpPort`], and a [`Handler`] for the one serving loop.

mod port;
mod serve;

pub(super) use self::port::{Counters, PortSpec, UdpPort, datagrams};
pub(crate) use self::port::{UdpEnv, UdpService};
pub(super) use self::serve::{Batch, Handler, ShardSocket};
