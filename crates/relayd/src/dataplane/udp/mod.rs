//! What every UDP service is made of. It binds a [`UdpPort`], and each shard then runs the loop in [`serve`]: receive a
//! batch, ask the service's [`Handler`] for a verdict on each run of datagrams, and send from the same buffer.

mod port;
mod serve;

pub(super) use self::port::{Counters, PortSpec, UdpPort, datagrams};
pub(crate) use self::port::{UdpEnv, UdpService};
pub(super) use self::serve::{Batch, Handler, ShardSocket};
