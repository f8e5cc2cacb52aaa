//! Byte rates and the monthly quota, for every protocol.
//!
//! The packet path locks only the [`Meter`] of whoever pays. Every tick the [`Limiter`] reads the meters
//! that are in use, divides the shared rates between them, and writes each its share.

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
pub use meter::{Meter, Payer};
pub use rules::{Rules, TenantRules};
pub use tokens::{Flow, Tokens};
