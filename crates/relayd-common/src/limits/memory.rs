//! The memory budget. What is left after the base is divided into parts, which the tuning page adds up.

use std::time::Duration;

use super::{KIB, MIB};

/// Set aside for the program, its threads, netmaps and lists of keys.
pub const BASE_BYTES: usize = 8 * MIB;
/// Set aside for each shard: its inbox, its scratch and its free buffers.
pub const SHARD_BYTES: usize = 4 * MIB;
/// Memory for each shard that is started unasked.
pub const MEMORY_PER_SHARD_BYTES: usize = 32 * MIB;
/// The least that `memory-limit` may be.
pub const LEAST_MEMORY_BYTES: usize = 32 * MIB;

/// Parts in the whole.
pub const PARTS: usize = 32;
/// Parts for logged-in clients.
pub const CLIENT_PARTS: usize = 14;
/// Parts for packets that are queued, half read or half written.
pub const QUEUE_PARTS: usize = 5;
/// Parts for kernel TCP buffers above their floor.
pub const TCP_PARTS: usize = 3;
/// Parts for connections that have not logged in. A quarter of it is for those with large buffers.
pub const PENDING_PARTS: usize = 3;
/// Parts for the buffers of UDP sockets.
pub const UDP_SOCKET_PARTS: usize = 3;
/// Parts for the tables of endpoints, hub links and forwarded clients.
pub const UDP_SESSION_PARTS: usize = 1;
/// Parts for who has sent to whom.
pub const PEER_PARTS: usize = 2;
/// Parts for the admin listener. Half of it is for large answers.
pub const ADMIN_PARTS: usize = 1;
/// A shard's free buffers of one size take at most the memory divided by this and by the number of shards.
pub const POOL_SHARE: usize = 512;

/// An idle client: its task, its socket in the kernel, and its rows in the ledger and in an admin answer.
pub const CLIENT_BYTES: usize = 8 * KIB;
/// What TLS adds to that.
pub const CLIENT_TLS_BYTES: usize = 4 * KIB;
/// On a relay that has members, strangers leave the clients' share divided by this to them.
pub const MEMBER_HEADROOM: usize = 4;
/// One tenant, or one address of strangers, leaves one seat or endpoint free for each so many that it holds.
pub const LEFT_TO_OTHERS: usize = 16;
/// A connection that has not logged in, with its handshake, its buffers and the kernel's part.
pub const PENDING_CONNECTION_BYTES: usize = 48 * KIB;
/// The buffers that this includes. More comes from a share that all of them draw on.
pub const PENDING_BUFFER_BYTES: usize = 16 * KIB;
/// That share, however much memory there is.
pub const LOGIN_BUDGET_BYTES: usize = 32 * MIB;
/// An admin connection, with a small answer and the kernel's part.
pub const ADMIN_CONNECTION_BYTES: usize = 160 * KIB;
/// An endpoint, a hub link and a forwarded client together.
pub const UDP_SESSION_BYTES: usize = 4 * KIB;
/// A key's entry in the session table, which its peers may keep after it has left.
pub const ACCOUNT_BYTES: usize = 512;
/// What a client may remember of its peers without a charge, in each of its two lists.
pub const FREE_PEER_BYTES: usize = 256;

/// relayd sizes TCP buffers itself if it may use less than the machine's memory divided by this. Otherwise
/// `net.ipv4.tcp_mem`, about a tenth of the machine, fits the budget.
pub const CONFINED: usize = 3;
/// The kernel's buffer that a connection then always has, in each direction.
pub const TCP_FLOOR_BYTES: usize = 8 * KIB;
/// One connection's buffers may take what is free of their share divided by this.
pub const TCP_FRACTION: usize = 8;
/// What a busy connection keeps in each direction, once it has it, however many newcomers want the share.
pub const TCP_KEPT_BYTES: usize = 128 * KIB;
/// A connection that may take this much is left to the kernel's autotuning.
pub const TCP_AUTOTUNE_BYTES: usize = 4 * MIB;
/// The buffers with which autotuning starts, as Linux's own.
pub const TCP_INITIAL_BYTES: usize = 128 * KIB;
/// How long a client may accept no bytes while it holds part of a share that is nearly spent.
pub const TCP_STALL: Duration = Duration::from_secs(2);

/// Between two checks whether the allocator holds memory that it could give back.
pub const TRIM: Duration = Duration::from_secs(2);
/// How much it must have come to hold.
pub const TRIM_BYTES: usize = 4 * MIB;

/// Descriptors that no client may take, or a quarter of the limit if that is less. They serve the admin and
/// plain-HTTP listeners, files, verifiers, control servers and mesh links.
pub const DESCRIPTOR_RESERVE: usize = 1280;
/// Descriptors that logged-in clients leave to newcomers, so that a refusal can be explained. At most an eighth.
pub const DESCRIPTOR_HEADROOM: usize = 64;
/// Descriptors that the relay opens after it has counted those that are open.
pub const STARTUP_DESCRIPTORS: usize = 12;
