//! Relays WireGuard without its private keys, and with no socket, clock or thread. Not a public API.

mod clients;
mod hub;
mod mac;

pub use clients::{Clients, ForwardDrop, HANDSHAKE_PATIENCE};
pub use hub::{Delivery, Hub, HubDrop, Member, Router, SWEEP};
pub use mac::Mac1;
