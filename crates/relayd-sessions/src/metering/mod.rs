//! Enforces byte rates and monthly quotas, for every protocol.
//!
//! The packet path locks only the meter of whoever pays. Every tick the [`Limiter`] reads the meters that are in use,
//! divides the shared rates between them, and writes each its share and whether the [ledger](crate::ledger) has it
//! over a quota.

mod limiter;
mod meter;
mod rules;
mod share;
mod terms;
#[cfg(test)]
mod tests;
mod tokens;

pub use limiter::{Limiter, Refusal};
pub(crate) use meter::Meter;
pub use rules::{Rules, TenantRules};
pub use terms::Terms;
pub use tokens::{ByteRate, Tokens};
