//! The connection to a tailnet's control server.

use std::time::Duration;

use super::{KIB, MIB};

/// One frame of the netmap stream. It is parsed as it arrives, never held whole.
pub const FRAME_BYTES: usize = 64 * MIB;
/// Pieces of a frame that wait for the parser.
pub const FRAME_PIECES: usize = 8;
/// Peers in a netmap, however many frames brought them.
pub const PEERS: usize = 250_000;
/// Named packet filters that hold a relay grant.
pub const FILTERS: usize = 10_000;
/// Any other reply, and the payload that may come before HTTP/2.
pub const REPLY_BYTES: usize = MIB;
/// Bytes that wait between Noise and HTTP/2, each way.
pub const PIPE_BYTES: usize = 64 * KIB;
/// Characters of a fault's cause that reach the log.
pub const CAUSE_CHARS: usize = 400;
/// Connecting, and each request that does not wait for a person.
pub const REQUEST: Duration = Duration::from_secs(30);
/// How long one login link is waited on before a new one is asked for.
pub const LOGIN: Duration = Duration::from_secs(30 * 60);
/// The wait for a whole frame. Control servers send a keep-alive about once a minute.
pub const WATCHDOG: Duration = Duration::from_secs(120);
/// The first wait before a new attempt.
pub const BACKOFF_MIN: Duration = Duration::from_millis(250);
/// The longest wait before a new attempt. A connection that lasted this long starts the back-off afresh.
pub const BACKOFF_MAX: Duration = Duration::from_secs(30);
/// The least time between two writes of the netmap.
pub const SAVE_INTERVAL: Duration = Duration::from_secs(2);
/// How long before the node key expires the log says so.
pub const EXPIRY_WARNING: Duration = Duration::from_secs(14 * 24 * 60 * 60);
/// The longest `Retry-After` that is obeyed. A longer one is cut to this.
pub const RETRY_AFTER_MAX: Duration = Duration::from_secs(60 * 60);
/// The longest wait after a 429 that names no time.
pub const RETRY_AFTER_DEFAULT: Duration = Duration::from_secs(10);
/// Pings of the control server that are being answered at once.
pub const PINGS: usize = 8;
/// The URL and the payload of one of them.
pub const PING_BYTES: usize = 64 * KIB;
/// Health messages that are shown, in each of their two forms.
pub const HEALTH_MESSAGES: usize = 16;
/// Tailnet lock signatures within one another. Clients read no more.
pub const SIGNATURE_DEPTH: usize = 16;
/// How long an auth key lasts that was made with an OAuth client secret.
pub const OAUTH_KEY_LIFETIME: Duration = Duration::from_secs(60 * 60);
