//! The admin listener and the state directory.

use std::time::Duration;

use super::{KIB, MIB};

/// Admin connections at once, unless the budget allows fewer. One more closes the oldest, so that idle ones cannot lock a probe out.
pub const CONNECTIONS: usize = 64;
/// A request's line and headers.
pub const HEAD_BYTES: usize = 16 * KIB;
/// An answer beyond this draws on the budget until it has been read, and gets 503 if that is spent.
pub const SMALL_ANSWER_BYTES: usize = 32 * KIB;
/// The kernel's buffer in each direction, for the admin and plain-HTTP listeners.
pub const SOCKET_BYTES: usize = 32 * KIB;
/// A request's body.
pub const BODY_BYTES: usize = 4 * KIB;
/// The wait for a request's head, on a new or an idle connection, and then again for its body.
pub const REQUEST_TIME: Duration = Duration::from_secs(10);
/// After this long a connection takes no further request, and has [`REQUEST_TIME`] to finish its last.
pub const CONNECTION_TIME: Duration = Duration::from_secs(60);

/// A key, a certificate chain or another file of the state directory.
pub const STORED_FILE_BYTES: usize = MIB;
/// A stored netmap.
pub const STORED_NETMAP_BYTES: usize = 64 * MIB;
/// The wait for another process that is writing to the state directory.
pub const STATE_LOCK_TIME: Duration = Duration::from_secs(10);
/// How long a self-signed certificate lasts. A new one means a new pin for every client.
pub const SELF_SIGNED_LIFETIME: Duration = Duration::from_secs(50 * 365 * 86_400);
