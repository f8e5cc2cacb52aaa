//! What every UDP service is made of: a [`UdpPort`], and a [`Handler`] for the one serving loop.

mod counters;
mod port;
mod serve;
mod service;

pub(super) use self::counters::{Counters, datagrams};
pub(crate) use self::port::UdpEnv;
pub(super) use self::port::{PortSpec, UdpPort};
pub(super) use self::serve::{Batch, Handler, ShardSocket};
pub(crate) use self::service::UdpService;
