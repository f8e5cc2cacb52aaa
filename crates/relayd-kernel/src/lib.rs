//! Forwards proven UDP flows in tc eBPF programs. Not a public API.
//!
//! `bpf/forward.c` learns each flow's way out from the host's own stack. This crate tells it which flows there are,
//! sets what each may send, and feeds its counts back.

#![allow(unsafe_code)]

mod error;
mod forwarding;
mod interfaces;
mod maps;
mod mirror;
mod program;

pub use error::Error;
pub use forwarding::{Forwarding, Keeper, Status};
pub use program::drop_spent_capabilities;
