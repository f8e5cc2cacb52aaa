//! Byte rates and the monthly quota, for every protocol.
//!
//! The packet path locks only the meter of whoever pays. Every tick the [`Limiter`] reads the meters
//! that are in use, divides the shared rates between them, and writes each its share.

mod grant;
mod groups;
mod ledger;
mod limiter;
mod meter;
mod rules;
mod share;
#[cfg(test)]
mod tests;
mod tokens;

pub use ledger::{Month, Terms, Usage};
pub use limiter::{Limiter, Refusal};
pub(crate) use meter::Meter;
pub use rules::{Rules, TenantRules};
pub use tokens::{ByteRate, Tokens};
