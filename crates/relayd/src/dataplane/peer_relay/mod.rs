//! Tailscale's UDP peer relay, as `net/udprelay` serves it.

mod advertise;
mod service;

pub(super) use self::service::NAME;
pub(crate) use self::service::PeerRelay;
