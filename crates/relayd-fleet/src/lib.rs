//! The PostgreSQL database that the relays of a fleet share. Not a public API.
//!
//! Each relay writes only its own rows, and every write can be repeated. Quotas go by one row of [`Totals`] for each relay, which is small
//! enough to exchange every second. The rows by machine follow more slowly, and are for listings.

mod address;
mod listing;
mod records;
mod session;

pub use address::Address;
pub use records::{Exchange, SharedKick, Totals, UsageRecord};
pub use session::Session;
