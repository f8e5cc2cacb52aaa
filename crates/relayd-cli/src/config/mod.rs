//! Reads variables and the config file, for whatever flags it is given.
//!
//! A variable or a key is checked by its flag's own parser and then becomes that flag's default, so the
//! three accept the same values and a flag wins.

pub mod file;
mod layer;

pub use self::layer::{Layer, read_variables, variable_name, warn_of_misspelt_variables, with_defaults};
