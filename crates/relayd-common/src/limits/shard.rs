//! Shards, their buffers and the handle.

use std::time::Duration;

use super::{KIB, MIB};

/// Shards in one relay.
pub const MAX_SHARDS: usize = 256;
/// Threads that run handshakes, HTTP and the admin listener.
pub const MAX_FRONT_DOOR_THREADS: usize = 16;
/// Submissions that a ring holds before it must enter the kernel.
pub const RING_SUBMISSIONS: u32 = 256;
/// Completions that a ring holds. The kernel keeps any more on a slower list.
pub const RING_COMPLETIONS: u32 = 8192;
/// Reads on a shard that never rests, after which its tasks stop so that the ring is submitted.
pub const TURNS_PER_SUBMISSION: u32 = 128;
/// Messages waiting for one shard. A sender that finds it full stops reading its client.
pub const INBOX_MESSAGES: usize = 128;
/// Of those, parcels that are larger than a TLS record.
pub const INBOX_LARGE_PARCELS: usize = 8;
/// Parcels that wait on one shard for room in another's inbox. Beyond it the shard reads only from light clients, and beyond twice that from nobody.
pub const TRANSIT_BYTES: usize = 256 * KIB;
/// Packets for connections that are about to write. Beyond it the shard pauses its reading in the same way.
pub const UNWRITTEN_BYTES: usize = 4 * MIB;
/// Holds, releases and closes waiting for one shard. Each also takes effect by a timer if it is lost.
pub const SIGNALS: usize = 16 * KIB;

/// The largest write that goes by the ring while its socket has room: one full-size packet.
pub const RING_WRITE_BYTES: usize = 1600;
/// Other connections that must be about to write, for a write to go by the ring.
pub const RING_WRITERS: usize = 32;
/// What one connection may read in a turn.
pub const READ_BYTES: usize = 64 * KIB;
/// Plaintext in one write.
pub const WRITE_BYTES: usize = 96 * KIB;
/// Buffers in one write.
pub const WRITE_BUFFERS: usize = 64;

/// Buffer sizes: one packet, one TLS record, and one write with its TLS overhead.
pub const BUFFER_SIZES: [usize; 3] = [2 * KIB, 16 * KIB, WRITE_BYTES + 4 * KIB];
/// Free buffers of each size that a busy shard keeps, in bytes. All shards share twice as much again.
pub const POOL_BYTES: usize = MIB;

/// Events that a slow subscriber may fall behind by.
pub const EVENT_BACKLOG: usize = 1024;
/// How long a shutdown waits for queued packets to leave.
pub const DRAIN: Duration = Duration::from_secs(2);
/// Emptied flow lists that a shard keeps for reuse.
pub const SPARE_FLOWS: usize = 256;
