//! One snapshot of the relay, its renderings, and the admin listener that serves them.

pub(crate) mod admin;
mod metrics;
mod problems;
mod reporter;
mod snapshot;
mod status;
pub(crate) mod varz;

pub(crate) use self::problems::Monitor;
pub(crate) use self::reporter::{Detail, Notes, Reporter};
pub(crate) use self::snapshot::Facts;
