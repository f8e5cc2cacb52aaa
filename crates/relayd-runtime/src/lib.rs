//! Shards, the two I/O drivers, TLS and UDP batching. It knows no relay protocol, and holds all of
//! relayd's `unsafe`. Not a public API.

#![allow(unsafe_code)]

mod alarm;
mod driver;
mod handshake;
pub mod host;
#[cfg_attr(target_env = "musl", path = "ktls_absent.rs")]
mod ktls;
mod ktls_card;
mod ktls_socket;
mod ktls_sys;
mod nonblocking;
mod socket;
mod stream;
mod tcp_buffers;
mod tcp_info;
mod tls;
pub mod udp;

pub use alarm::Alarm;
pub use driver::{Clock, Driver, Runtime, Vital, spawn_vital, vital};
pub use handshake::{Handover, HandshakeStream};
pub use host::bind_socket;
pub use ktls::KernelTls;
pub use ktls_card::card_offloads_tls;
pub use ktls_socket::WRITES_PER_COUNT;
pub use socket::RING_WRITERS;
pub use stream::{Buffers, Moving, ReadError, Reader, Received, Stream};
pub use tcp_buffers::{hold_at_floor, start_at_floor};
