//! Enforces byte rates and monthly quotas, for every protocol.
//!
//! The packet path locks only the meter of whoever pays. Every tick the [`Limiter`] reads the meters that are in use,
//! divides the shared rates between them, and writes each its share and whether the [ledger](crate::ledger) has it
//! over a quota.

mod limiter;
mod meter;
mod rules;
mod terms;
#[cfg(test)]
mod tests;
mod tokens;

pub use self::limiter::{Limiter, Refusal};
pub(crate) use self::meter::Meter;
pub use self::rules::{Rules, TenantRules};
pub use self::terms::{TICK, Terms};
pub use self::tokens::{ByteRate, Tokens};
