//! Sends datagrams to peers by their public keys, through a relay.
//!
//! It works through any DERP server. With relayd it also moves each peer to the UDP peer relay, falls back to
//! DERP within 3 seconds when UDP stops, and moves up again when it can. It reconnects by itself.
//!
//! ```no_run
//! use relayd_client::{Client, SecretKey};
//!
//! # async fn echo() -> Result<(), relayd_client::Error> {
//! let key = SecretKey::generate();
//! println!("send to {}", key.public_key());
//! let client = Client::builder("https://relay.example.com", key).connect().await?;
//! loop {
//!     let (from, payload) = client.recv().await?;
//!     client.send(from, &payload).await?;
//! }
//! # }
//! ```
//!
//! # Payloads are yours to encrypt
//!
//! This crate neither encrypts nor authenticates payloads. The relay can read and change them, and on the UDP
//! path so can every network on the way. Run WireGuard, QUIC or Noise over it, as the `quic` example does.
//!
//! The key that [`Client::recv`] returns says where to send a reply. It is no proof of who wrote the payload:
//!
//! - Over DERP it is the server's word that the sender logged in with that key. A server, or any other of its
//!   mesh, can name whom it likes.
//! - Over UDP it means that the datagram bore the address and number of an endpoint on which that peer has
//!   proved its key. Whoever can forge the relay's source address can add datagrams.
//!
//! Anyone whom the server admits can send to you. Datagrams may be lost, repeated or reordered.
//!
//! Changes of path and faults of the connection are logged through `tracing`.

#![warn(missing_docs)]

mod builder;
mod client;
mod derp;
mod error;
mod key;
mod network;
mod paths;
mod shared;
mod staleness;

pub use relayd_wire::key::{NodeKey, ParseKeyError};

pub use builder::Builder;
pub use client::Client;
pub use error::{Error, ErrorKind};
pub use key::SecretKey;
pub use paths::Path;
