//! Tailscale's UDP peer relay, as `net/udprelay` serves it.
//!
//! [`advertise`] finds the addresses that clients are told. In [`service`] an endpoint is allocated, each side binds it, and
//! its datagrams are forwarded until it expires.

mod advertise;
mod service;

pub(super) use self::service::NAME;
pub(crate) use self::service::PeerRelay;
