//! Reads one value from text, a variable or a small file.

pub mod amount;
pub mod auth_key;
pub mod text;

pub use relayd_command::{address, key_file};
