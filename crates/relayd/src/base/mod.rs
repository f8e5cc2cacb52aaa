//! What every service stands on, in the order of a start: the [`state_dir`] and the [`identity`] in it, the [`budget`], the
//! [`ledger`] and its [`metering`], and the sockets in [`listen`]. [`core`] is the part that every service holds.

pub(crate) mod budget;
pub(crate) mod core;
pub(crate) mod identity;
pub(crate) mod ktls;
pub(crate) mod ledger;
pub(crate) mod listen;
pub(crate) mod metering;
pub(crate) mod process;
pub(crate) mod state_dir;
