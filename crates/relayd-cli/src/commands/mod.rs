//! The subcommands, and what they share: the admin client and text for a terminal.

mod admin;
pub mod bench;
pub mod derp_map;
pub mod derper;
pub mod doctor;
mod door;
pub mod drain;
mod format;
pub mod init;
pub mod invite;
pub mod kick;
pub mod manual;
pub mod reload;
pub mod rotate;
pub mod serve;
pub mod status;
pub mod usage;
