//! What `relayd` and `relayd-tunnel` share as programs: the log, how a command ends, and some values. Portable, and not a public API.

pub mod address;
pub mod config;
pub mod key_file;
pub mod logging;
mod outcome;
pub mod table;

pub use outcome::{Failure, block_on, exit, output, print};
