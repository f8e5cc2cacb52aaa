//! Tailscale's UDP peer relay, as `net/udprelay` serves it.

mod advertise;
mod handler;
mod history;
mod service;

pub(super) use self::service::NAME;
pub(crate) use self::service::PeerRelay;
