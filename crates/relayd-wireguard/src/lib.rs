//! Relays WireGuard without its private keys, and with no socket, clock or thread. Not a public API.

mod clients;
mod hub;
mod mac;

pub use clients::{Clients, ForwardDrop};
pub use hub::{Delivery, Hub, HubDrop, Router};
pub use mac::Mac1;

/// What one subscriber has: an IPv4 address, or an IPv6 /64.
fn network(address: &std::net::SocketAddr) -> u64 {
    match address.ip() {
        std::net::IpAddr::V4(ip) => u64::from(ip.to_bits()) | 1 << 32,
        std::net::IpAddr::V6(ip) => (ip.to_bits() >> 64) as u64,
    }
}
