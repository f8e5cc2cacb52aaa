//! Proxies and WebSockets at the DERP listener.

use std::time::Duration;

use super::KIB;

/// A line of the PROXY protocol's version 1, by its specification.
pub const PROXY_LINE_BYTES: usize = 107;
/// A header of its version 2, with whatever the proxy adds to the addresses.
pub const PROXY_HEADER_BYTES: usize = 16 * KIB;
/// Between two log messages about one kind of misconfigured proxy or client.
pub const ADVICE_PAUSE: Duration = Duration::from_secs(60);

/// A WebSocket message from a client. The largest DERP packet fits twice.
pub const WEBSOCKET_MESSAGE_BYTES: usize = 128 * KIB;
/// A message to a client. With its header it fills one TLS record, and Tailscale's client takes at most 32 KiB.
pub const WEBSOCKET_CHUNK_BYTES: usize = 16 * KIB - 4;
/// The closing handshake.
pub const WEBSOCKET_CLOSE: Duration = Duration::from_secs(1);
/// One read before a login.
pub const HANDSHAKE_READ_BYTES: usize = 4096;
/// The first read, which tells TLS from a PROXY header and from plain HTTP.
pub const FIRST_READ_BYTES: usize = 2048;
