//! The load generator.

use std::time::Duration;

use super::MIB;

/// Pairs of clients in one run.
pub const MAX_PAIRS: usize = 10_000;
/// Packets in one write.
pub const MAX_BURST: usize = 64;
/// How long all the clients of one run may take to connect.
pub const CONNECT: Duration = Duration::from_secs(60);
/// How long one run may send.
pub const MAX_DURATION: Duration = Duration::from_secs(600);
/// How long packets may still arrive after the last is sent. Later ones count as lost.
pub const DRAIN: Duration = Duration::from_secs(2);
/// How long a full window waits with nothing arriving, before its packets are taken for lost.
pub const WINDOW_STALL: Duration = Duration::from_millis(250);
/// Between the packets of the latency probe.
pub const PROBE_INTERVAL: Duration = Duration::from_millis(2);
/// Tries at binding a peer-relay endpoint.
pub const BIND_ATTEMPTS: usize = 20;
/// How long one try waits for each reply.
pub const BIND_REPLY: Duration = Duration::from_millis(500);
/// What each UDP socket asks of the kernel, in each direction.
pub const SOCKET_BYTES: usize = 4 * MIB;
/// Packets in flight for each pair of `relayd bench --rate max`.
pub const BENCH_WINDOW: u64 = 256;
/// Packets in one write of `relayd bench`.
pub const BENCH_BURST: usize = 16;
