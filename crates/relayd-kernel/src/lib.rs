//! Forwards proven UDP flows in a tc eBPF program. It mirrors the session table's flows into the program's maps,
//! and feeds the program's counts back. Not a public API.

#![allow(unsafe_code)]

mod abi;
mod attach;
mod capabilities;
mod error;
mod forwarding;
mod mirror;
mod netlink;
mod ports;
mod program;
mod slots;

pub use capabilities::drop_spent_capabilities;
pub use error::Error;
pub use forwarding::{Forwarding, Port, Status};
