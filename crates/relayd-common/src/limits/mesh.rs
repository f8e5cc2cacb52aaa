//! The other DERP servers of a region.

use std::time::Duration;

/// Peers in the configuration.
pub const PEERS: usize = 64;
/// Addresses of one peer's name that get a link.
pub const ADDRESSES_PER_PEER: usize = 64;
/// Between look-ups of a peer's name.
pub const RESOLVE: Duration = Duration::from_secs(5);
/// The first and the longest pause before a link is dialled again.
pub const RETRY: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];
/// Between checks that an address still leads to this relay itself.
pub const SELF_CHECK: Duration = Duration::from_secs(60);
/// How long a link may be idle before TCP probes it, and between probes.
pub const PROBE: Duration = Duration::from_secs(3);
/// How long a link may go unacknowledged before its routes are withdrawn.
pub const SILENCE: Duration = Duration::from_secs(10);

/// Keys that one peer may announce. Further ones are not routed to.
pub const REMOTE_KEYS: usize = 1 << 20;
/// Changes that one watcher may fall behind by before it is closed.
pub const WATCHER_BACKLOG: usize = 1 << 20;
/// Changes in one write to a watcher.
pub const PRESENCE_BATCH: usize = 256;
/// The body of a presence frame. Today's have at most 51 bytes.
pub const PRESENCE_FRAME_BYTES: usize = 1024;
/// Pairs of keys that a peer's connection remembers having noted for peer-gone frames.
pub const NOTED_PAIRS: usize = 1024;
/// How long it remembers one.
pub const NOTED_FOR: Duration = Duration::from_secs(1);
/// Disco rates that the senders behind one peer are hashed into.
pub const REMOTE_DISCO_BUCKETS: usize = 256;
