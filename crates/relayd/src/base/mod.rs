//! What every service stands on.

pub(crate) mod blocks;
pub(crate) mod budget;
pub(crate) mod core;
pub(crate) mod flow_file;
pub(crate) mod identity;
pub(crate) mod ktls;
pub(crate) mod listen;
pub(crate) mod metering;
pub(crate) mod process;
pub(crate) mod state_dir;
