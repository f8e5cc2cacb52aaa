//! DERP connections.

use std::time::Duration;

use super::{KIB, MIB};
use crate::Rate;

/// From accepting a connection to the end of its login: TLS, HTTP and admission included.
pub const LOGIN: Duration = Duration::from_secs(10);
/// Connections that have not logged in, unless the budget allows fewer.
pub const PENDING_CONNECTIONS: usize = 8192;
/// How long such a connection keeps its place when all are taken. After that the oldest gives way.
pub const PENDING_GRACE: Duration = Duration::from_secs(2);
/// A network that has these places divided by this gives way to any other at once.
pub const PENDING_HEAVY: usize = 8;
/// Once none of such a network's connections has logged in for this long, its further ones are refused.
pub const PENDING_STALL: Duration = Duration::from_millis(500);
/// How soon a newcomer that found no place looks again.
pub const PENDING_RETRY: Duration = Duration::from_millis(20);
/// The kernel's accept queue, which `net.core.somaxconn` may shorten.
pub const LISTEN_BACKLOG: i32 = 16384;
/// The pause after a failed accept, which usually means that descriptors ran out.
pub const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
/// The head of an HTTP request.
pub const REQUEST_HEAD_BYTES: usize = 16 * KIB;
/// Header lines in an HTTP request.
pub const REQUEST_HEADERS: usize = 100;
/// The life of a connection that asks for pages and never upgrades.
pub const HTTP_CONNECTION: Duration = Duration::from_secs(30);
/// The client-info frame.
pub const CLIENT_INFO_BYTES: usize = 256 * KIB;
/// A frame of an unknown kind, which is skipped without being stored.
pub const UNKNOWN_FRAME_BYTES: usize = 10 * MIB;
/// The body of a ping.
pub const PING_BYTES: usize = 1000;
/// TLS bytes that wait for the rest of their record or handshake message.
pub const TLS_PARTIAL_BYTES: usize = 80 * KIB;
/// TLS replies, such as key updates, that wait to be written.
pub const TLS_REPLY_BYTES: usize = 64 * KIB;

/// How long a refused client is kept connected, so that it does not redial at once.
pub const REFUSAL_HOLD: Duration = Duration::from_secs(5);
/// Refused clients held at once. Further ones are closed without an explanation.
pub const REFUSALS_HELD: usize = 1024;
/// The explanation in a Health frame.
pub const HEALTH_TEXT_BYTES: usize = 512;

/// Connections with one key. A further one closes the oldest.
pub const CONNECTIONS_PER_KEY: usize = 64;
/// Destinations that a connection remembers.
pub const CACHED_DESTINATIONS: usize = 512;
/// Peers that are told when a key leaves.
pub const PEERS_TOLD_OF_LEAVING: usize = 4096;
/// "Not here" answers to one connection.
pub const NOT_HERE_RATE: Rate = Rate::new(1, 3);

/// Between keep-alives. Each connection starts at its own offset.
pub const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// Between a shard's checks for keep-alives, stale packets and stalled writes, while it has clients.
pub const SWEEP: Duration = Duration::from_secs(1);
/// Such checks without a packet, after which a client gives back what it kept to be quicker.
pub const IDLE_SWEEPS: u8 = 2;
/// Between TCP's keep-alive probes, where they are switched on.
pub const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);
/// How long a mesh peer, or by default a client, may accept no bytes at all before it is closed.
pub const WRITE_STALL: Duration = Duration::from_secs(60);

/// What the kernel holds for one receiver and has not yet sent. The rest waits in the relay's queue, which
/// is fair. Bytes in flight do not count, so this does not limit a long path.
pub const UNSENT_BYTES: u32 = 128 * KIB as u32;
/// For a slow receiver, that and each write are cut to what it drains in this time.
pub const BURST_TIME: Duration = Duration::from_millis(10);
/// But to no less than this.
pub const MIN_BURST_BYTES: usize = 8 * KIB;
/// How long writes must have waited for a receiver before its rate is worked out anew.
pub const DRAIN_WINDOW: Duration = Duration::from_millis(100);
/// Packets queued for one receiver.
pub const QUEUE_BYTES: usize = 4 * MIB;
/// How long a queue must go without emptying for its receiver to be behind.
pub const QUEUE_BEHIND: Duration = Duration::from_millis(10);
/// Senders that one queue tells apart. Further ones share one place.
pub const QUEUE_FLOWS: usize = 512;
/// What a new or light sender may send ahead of the bulk senders.
pub const QUEUE_CREDIT_BYTES: usize = 64 * KIB;
/// A sender with no more than this in a queue is light, and is the last to lose packets when memory is short.
pub const LIGHT_FLOW_BYTES: usize = 4 * KIB;
/// A client whose last read made no more parcels than this is light, and is the last that its shard stops reading.
pub const LIGHT_READ_PARCELS: usize = 8;
/// Packets that are queued, half read or half written, unless the budget allows less.
pub const QUEUE_BUDGET_BYTES: usize = 512 * MIB;
/// Once a shard's queues hold this much, a small packet waits in a buffer of its own size.
pub const COMPACT_FROM_BYTES: usize = MIB;
/// How long a packet may wait in a queue.
pub const QUEUE_AGE: Duration = Duration::from_millis(500);
/// How long a queued buffer takes further packets. Its packets go stale together.
pub const QUEUE_FILL: Duration = Duration::from_millis(50);
/// Control frames queued for one receiver.
pub const CONTROL_LANE_BYTES: usize = 64 * KIB;
/// Disco packets queued for one receiver. Further ones wait with the data.
pub const DISCO_LANE_BYTES: usize = 16 * KIB;
/// The largest packet that may use the disco lane.
pub const DISCO_PACKET_BYTES: usize = KIB;
/// Packets from one connection that may use the disco lane. Further ones wait with the data.
pub const DISCO_RATE: Rate = Rate::new(50, 100);

/// Queue length from which a fast receiver holds its bulk senders back.
pub const HOLD_FROM_BYTES: usize = 256 * KIB;
/// One sender's part of that queue that makes it a bulk sender.
pub const HOLD_SENDER_BYTES: usize = 32 * KIB;
/// Bytes a second that make a receiver fast: 100 Mbit/s.
pub const HOLD_DRAIN_RATE: u64 = 12_500_000;
/// The longest that a fast receiver holds a sender after it stops draining.
pub const HOLD: Duration = Duration::from_millis(50);
/// The pause after each full read from a sender whose packets are overflowing a queue. It leaves that sender
/// about 250 Mbit/s, and the shard's time to those whose packets arrive.
pub const OVERFLOW_PAUSE: Duration = Duration::from_millis(1);
