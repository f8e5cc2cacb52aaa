//! Divides what the host allows among the relay's parts.

use crate::limits::derp::{PENDING_CONNECTIONS, QUEUE_BUDGET_BYTES};
use crate::limits::memory::{DESCRIPTOR_RESERVE, MEMORY_PER_SHARD_BYTES};
use crate::limits::metering::USAGE_ROWS_IN_MEMORY;
use crate::limits::udp::SOCKET_BYTES_RANGE;
use crate::limits::{admin, certificate};

/// Set aside for the program, its threads, netmaps and lists of keys.
const BASE_BYTES: usize = 8 << 20;
/// Set aside for each shard: its inbox, its scratch and its free buffers.
const SHARD_BYTES: usize = 4 << 20;
/// Parts in the whole.
const PARTS: usize = 32;
/// Parts for logged-in clients.
const CLIENT_PARTS: usize = 14;
/// Parts for packets that are queued, half read or half written.
const QUEUE_PARTS: usize = 5;
/// Parts for kernel TCP buffers above their floor.
const TCP_PARTS: usize = 3;
/// Parts for connections that have not logged in. A quarter of it is for those with large buffers.
const PENDING_PARTS: usize = 3;
/// Parts for the buffers of UDP sockets.
const UDP_SOCKET_PARTS: usize = 3;
/// Parts for the tables of endpoints, hub links and forwarded clients.
const UDP_SESSION_PARTS: usize = 1;
/// Parts for who has sent to whom.
const PEER_PARTS: usize = 2;
/// Parts for the admin listener. Half of it is for large answers.
const ADMIN_PARTS: usize = 1;
/// A shard's free buffers of one size take at most the memory divided by this and by the number of shards.
const POOL_SHARE: usize = 512;
/// An idle client: its task, its socket in the kernel, and its rows in the ledger and in an admin answer.
const CLIENT_BYTES: usize = 8 << 10;
/// What TLS adds to that.
const CLIENT_TLS_BYTES: usize = 4 << 10;
/// One tenant, or one address of strangers, leaves one seat or endpoint free for each so many that it holds.
const LEFT_TO_OTHERS: usize = 16;
/// A connection that has not logged in, with its handshake, its buffers and the kernel's part.
const PENDING_CONNECTION_BYTES: usize = 48 << 10;
/// A pending connection's own buffers. More comes from a share that all of them draw on.
pub const PENDING_BUFFER_BYTES: usize = 16 << 10;
/// The share for the buffers of large logins, however much memory there is.
const LOGIN_BUDGET_BYTES: usize = 32 << 20;
/// An admin connection, with a small answer and the kernel's part.
const ADMIN_CONNECTION_BYTES: usize = 160 << 10;
/// An endpoint, a hub link and a forwarded client together.
const UDP_SESSION_BYTES: usize = 4 << 10;
/// relayd sizes TCP buffers itself if it may use less than the machine's memory divided by this. Otherwise
/// `net.ipv4.tcp_mem`, about a tenth of the machine, fits the budget.
const CONFINED: usize = 3;
/// The kernel's buffer that a connection then always has, in each direction.
pub const TCP_FLOOR_BYTES: usize = 8 << 10;
/// Free buffers of each size that a busy shard keeps, in bytes. All shards share twice as much again.
pub(crate) const POOL_BYTES: usize = 1 << 20;
/// What each peer-relay socket asks of the kernel, in each direction.
const RELAY_SOCKET_BYTES: usize = 8 << 20;

/// What the host allows. `usize::MAX` stands for no known limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Resources {
    /// What the relay may use.
    pub memory: usize,
    /// What the whole machine has.
    pub machine_memory: usize,
    /// Descriptors that the process may still open.
    pub descriptors: usize,
}

impl Resources {
    pub const UNLIMITED: Self =
        Self { memory: usize::MAX, machine_memory: usize::MAX, descriptors: usize::MAX };

    /// The most shards that are started by default.
    pub fn most_shards(self) -> usize {
        (self.memory / MEMORY_PER_SHARD_BYTES).max(1)
    }
}

/// Whether a tenant or an address that holds so many places may take one more. The more it holds, the more it must
/// leave, so it can have nearly all and never the last.
pub fn leaves_room(free: usize, held: usize) -> bool {
    free > held / LEFT_TO_OTHERS
}

/// The bounds that depend on [`Resources`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub memory: usize,
    /// Connections to the DERP listener that have not logged in.
    pub pending_connections: usize,
    pub http_connections: usize,
    pub admin_connections: usize,
    /// What logins buffer beyond [`PENDING_BUFFER_BYTES`] each.
    pub login_bytes: usize,
    pub client_bytes: usize,
    /// Packets that the relay holds: queued, half read or half written.
    pub queue_bytes: usize,
    /// Kernel TCP buffers above their floor. `None` where the kernel's own limit fits the budget.
    pub tcp_bytes: Option<usize>,
    pub peer_bytes: usize,
    pub admin_bytes: usize,
    /// Free buffers of each size that a shard keeps.
    pub pool_bytes: usize,
    /// The buffers of one shard's UDP sockets.
    udp_bytes: usize,
    /// Entries in each table of UDP sessions.
    pub udp_sessions: usize,
    /// Rows of usage in memory: those that wait to be stored, and again those of one answer.
    pub ledger_rows: usize,
    /// Descriptors that clients of any kind may hold.
    pub descriptors: usize,
}

impl Budget {
    pub fn new(host: Resources, shards: usize) -> Self {
        let shards = shards.max(1);
        let base = BASE_BYTES + shards * SHARD_BYTES;
        let usable = host.memory.saturating_sub(base).max(host.memory / 2);
        let share = |parts: usize| usable / PARTS * parts;

        let reserve = (host.descriptors / 4).min(DESCRIPTOR_RESERVE);
        let connections = share(PENDING_PARTS) / 4 * 3 / PENDING_CONNECTION_BYTES;
        let admin_connections = share(ADMIN_PARTS) / 2 / ADMIN_CONNECTION_BYTES;
        let http_connections = (connections / 8).min(reserve / 4).clamp(2, certificate::HTTP_CONNECTIONS);
        Self {
            memory: host.memory,
            pending_connections: connections.saturating_sub(http_connections).clamp(2, PENDING_CONNECTIONS),
            http_connections,
            admin_connections: admin_connections.min(reserve / 4).clamp(4, admin::CONNECTIONS),
            login_bytes: (share(PENDING_PARTS) / 4).min(LOGIN_BUDGET_BYTES),
            client_bytes: share(CLIENT_PARTS),
            queue_bytes: share(QUEUE_PARTS).min(QUEUE_BUDGET_BYTES),
            tcp_bytes: (host.memory < host.machine_memory / CONFINED).then_some(share(TCP_PARTS)),
            peer_bytes: share(PEER_PARTS),
            admin_bytes: share(ADMIN_PARTS) / 2,
            pool_bytes: (usable / POOL_SHARE / shards).min(POOL_BYTES),
            udp_bytes: share(UDP_SOCKET_PARTS) / shards,
            udp_sessions: (share(UDP_SESSION_PARTS) / UDP_SESSION_BYTES).max(1),
            ledger_rows: (share(CLIENT_PARTS) / CLIENT_BYTES).max(USAGE_ROWS_IN_MEMORY),
            descriptors: host.descriptors - reserve,
        }
    }

    /// What each UDP socket asks for in each direction, if a shard has `sockets` of them.
    pub fn udp_socket_bytes(self, sockets: usize) -> usize {
        // A socket has two directions, and the kernel doubles what each asks for.
        (self.udp_bytes / sockets.max(1) / 4).clamp(*SOCKET_BYTES_RANGE.start(), RELAY_SOCKET_BYTES)
    }

    /// What one logged-in client is charged while it is idle.
    pub fn client_cost(self, tls: bool) -> usize {
        let tls = if tls { CLIENT_TLS_BYTES } else { 0 };
        CLIENT_BYTES + tls + self.tcp_bytes.map_or(0, |_| 2 * TCP_FLOOR_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn container(memory: usize, shards: usize) -> Budget {
        Budget::new(Resources { memory, ..Resources::UNLIMITED }, shards)
    }

    #[test]
    fn the_parts_never_add_up_to_more_than_the_memory() {
        for memory in [32, 64, 128, 500, 1024, 2047].map(|mib| mib * MIB) {
            for shards in 1..=(Resources { memory, ..Resources::UNLIMITED }).most_shards() {
                let budget = container(memory, shards);
                let parts = [
                    BASE_BYTES + shards * (SHARD_BYTES + 4 * budget.udp_socket_bytes(1)),
                    (budget.pending_connections + budget.http_connections) * PENDING_CONNECTION_BYTES,
                    budget.admin_connections.saturating_sub(4) * ADMIN_CONNECTION_BYTES,
                    budget.udp_sessions * UDP_SESSION_BYTES,
                    budget.login_bytes + budget.client_bytes + budget.queue_bytes,
                    budget.tcp_bytes.unwrap() + budget.peer_bytes + budget.admin_bytes,
                ];
                assert!(parts.iter().sum::<usize>() <= memory, "{budget:?}");
            }
        }
    }

    #[test]
    fn a_small_container_holds_two_thousand_clients() {
        let budget = container(128 * MIB, 2);
        assert_eq!(budget.client_bytes / budget.client_cost(false), 2090);
    }

    #[test]
    fn a_relay_that_has_its_machine_leaves_tcp_buffers_to_the_kernel() {
        let host = Resources { memory: 512 * MIB, machine_memory: 512 * MIB, descriptors: 256 };
        let budget = Budget::new(host, 1);
        assert_eq!((budget.tcp_bytes, budget.descriptors), (None, 192));
        assert!(budget.admin_connections + budget.http_connections <= 32);
    }
}
