//! What every service stands on.

pub(crate) mod budget;
pub(crate) mod core;
pub(crate) mod identity;
pub(crate) mod ktls;
pub(crate) mod ledger;
pub(crate) mod listen;
pub(crate) mod metering;
pub(crate) mod process;
pub(crate) mod state_dir;
