//! Who may use DERP.

use std::time::Duration;

use super::{KIB, MIB};

/// Keys files, verify URLs and tailscaled sockets together.
pub const SOURCES: usize = 256;
/// A file of keys: room for 200,000, and little enough to refuse a wrong path in a small container.
pub const KEYS_FILE_BYTES: usize = 16 * MIB;
/// The name of a tenant.
pub const TENANT_BYTES: usize = 64;

/// One question to a verifier, from the dial to the end of the reply. derper allows the same.
pub const CHECK: Duration = Duration::from_secs(5);
/// A verifier's reply. tailscaled describes a whole node.
pub const REPLY_BYTES: usize = MIB;
/// Questions that one verifier works on at once, and so also the connections to it.
pub const RUNNING_CHECKS: usize = 32;
/// Questions that wait for their turn at one verifier.
pub const QUEUED_CHECKS: usize = 4 * KIB;
/// How long one may wait and still be asked. With [`CHECK`] it must fit into a login.
pub const QUEUE_WAIT: Duration = Duration::from_secs(2);
/// Logins that share the answer to one question.
pub const MERGED_CHECKS: usize = 64;
/// How long an unused connection to a verify URL may still be used. Later a NAT may have forgotten it.
pub const IDLE_CONNECTION: Duration = Duration::from_secs(30);

/// How long a yes is reused.
pub const ALLOWED_FOR: Duration = Duration::from_secs(30);
/// How long a no is reused. It is short, because a new node can outrun the news of itself.
pub const DENIED_FOR: Duration = Duration::from_secs(3);
/// How long a yes still admits while its verifier is down.
pub const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 60 * 60);
/// Allowed keys that are kept for each verifier. The oldest makes room.
pub const ALLOWED_KEYS: usize = 128 * KIB;
/// Denied keys that are kept for each verifier, apart so that strangers cannot push members out.
pub const DENIED_KEYS: usize = 4 * KIB;

/// The time over which one round of rechecks is spread.
pub const RECHECK_ROUND: Duration = Duration::from_secs(5 * 60);
/// Rechecks at once. They leave most of [`RUNNING_CHECKS`] to logins.
pub const RUNNING_RECHECKS: usize = 8;
/// Addresses of one key that one recheck asks about: those of all its connections, and as many that join meanwhile.
pub const RECHECKED_ADDRESSES: usize = 128;
/// The pause before a reload is tried again, after this host was short of descriptors or memory for it.
pub const RELOAD_RETRY: Duration = Duration::from_secs(1);
/// A machine's name, its user, and each of its tags. Longer ones are cut.
pub const MACHINE_NAME_BYTES: usize = 128;
/// Tags that are kept of one machine.
pub const MACHINE_TAGS: usize = 32;
/// Keys whose names are kept for each tailscaled.
pub const NAMED_KEYS: usize = 16 * KIB;
/// Kicks in force at once.
pub const KICKS: usize = 256;
/// The longest kick.
pub const KICK_TIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);
