//! Tailscale's UDP peer relay, as `net/udprelay` serves it.
//!
//! [`advertise`] finds the addresses that clients are told. In [`service`] an endpoint is allocated, each side binds it, and
//! it lasts until it expires. Each shard's [`handler`] forwards its datagrams, by UDP or over DERP as the [`bridge`] says.

mod advertise;
mod bridge;
mod handler;
mod service;

pub(super) use self::service::NAME;
pub(crate) use self::service::PeerRelay;
