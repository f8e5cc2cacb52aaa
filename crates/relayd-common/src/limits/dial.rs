//! Connections that relayd makes to a DERP or HTTP server.

use std::time::Duration;

use super::{KIB, MIB};

/// Each step of a dial: name lookup and TCP, TLS, the upgrade, the login.
pub const STEP: Duration = Duration::from_secs(10);
/// How long one of a name's addresses is tried while another is waiting.
pub const ADDRESS_ATTEMPT: Duration = Duration::from_secs(2);
/// The head of the reply to an upgrade.
pub const REPLY_HEAD_BYTES: usize = 16 * KIB;
/// Header lines in that reply.
pub const REPLY_HEADERS: usize = 100;
/// The body of a frame from the server. Tailscale's client has the same bound.
pub const FRAME_BYTES: usize = MIB;
/// Requests in one chain of redirects, the first included. Go has the same bound.
pub const REDIRECT_CHAIN: usize = 10;
/// What one read asks for.
pub const READ_BYTES: usize = 64 * KIB;
