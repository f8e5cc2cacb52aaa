//! What the process says to its surroundings: its failure, standard output, the log, and systemd.

pub mod capabilities;
mod failure;
pub mod logging;
mod stdout;
pub mod systemd;

pub use self::failure::Failure;
pub use self::stdout::{output, print};
