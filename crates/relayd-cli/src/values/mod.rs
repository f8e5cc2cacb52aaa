//! Reads one value from text, a variable or a small file.

pub mod address;
pub mod amount;
pub mod auth_key;
pub mod key_file;
pub mod text;
