//! Connects programs by their public keys, through a relay, whatever NAT or firewall they are behind.
//!
//! [`Client::connect`] and [`Client::accept`] give QUIC connections, which are encrypted from end to end. Each side proves
//! that it holds its key, so the relay can neither read nor forge them.
//!
//! ```no_run
//! use relayd_client::{Client, NodeKey, SecretKey};
//!
//! # async fn echo(key: SecretKey, friend: NodeKey) -> Result<(), Box<dyn std::error::Error>> {
//! let client = Client::builder("https://relay.example.com", key).connect().await?;
//! client.allow([friend])?;
//! let connection = client.accept().await?;
//! let (mut send, mut receive) = connection.accept_bi().await?;
//! tokio::io::copy(&mut receive, &mut send).await?;
//! send.finish()?;
//! connection.closed().await;
//! # Ok(())
//! # }
//! ```
//!
//! It works through any DERP server. With relayd it also moves each busy peer to the UDP peer relay, falls back to
//! DERP within 3 seconds when UDP stops, and moves up again when it can. It reconnects by itself.
//!
//! # Payloads are yours to encrypt
//!
//! [`Client::send`] and [`Client::recv`] carry raw datagrams, for what protects itself, such as WireGuard. They neither encrypt
//! nor authenticate. The relay can read and change them, and on the UDP path so can every network on the way.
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
mod inbox;
mod key;
mod losses;
mod network;
mod outbox;
mod paths;
mod queue;
mod shared;
mod staleness;
mod status;
mod streams;

pub use quinn;
pub use relayd_wire::key::{NodeKey, ParseKeyError};

pub use builder::{Builder, Relay};
pub use client::Client;
pub use error::{Error, ErrorKind};
pub use inbox::Batch;
pub use key::SecretKey;
pub use status::{Path, PeerStatus, RelayStatus};
pub use streams::Connection;
