//! Relays WireGuard without its private keys, and with no socket, clock or thread. Not a public API.

mod clients;
mod hub;
mod mac;

pub use clients::{Clients, ForwardDrop};
pub use hub::{Delivery, Hub, HubDrop, Member, Router};
pub use mac::Mac1;
