//! What the relay says of itself.
//!
//! The [`reporter`] takes one [`snapshot`] of every service, and [`problems`] adds its findings. [`metrics`], [`varz`] and
//! [`status`] render it, and [`admin`] serves them.

pub(crate) mod admin;
mod fleet;
mod links;
mod metrics;
mod problems;
mod reporter;
mod snapshot;
mod status;
pub(crate) mod varz;

pub(crate) use self::fleet::server_report;
pub(crate) use self::problems::Monitor;
pub(crate) use self::reporter::{Detail, Notes, Reporter};
pub(crate) use self::snapshot::Facts;
