//! How the bounds shrink where memory is short. A share is a divisor of the memory that the process may use.

use super::KIB;
use super::derp::{PENDING_CONNECTIONS, QUEUE_BUDGET_BYTES};
use super::udp::{RELAY_SOCKET_BYTES, SOCKET_BYTES_RANGE};

/// Packets queued for DERP receivers.
pub const QUEUE_SHARE: usize = 4;
/// Connections that have not logged in.
pub const PENDING_SHARE: usize = 4;
/// What one of them is reckoned to cost, the kernel's part included.
pub const PENDING_CONNECTION_BYTES: usize = 32 * KIB;
/// The buffers of all peer-relay sockets.
pub const UDP_SHARE: usize = 8;

/// The bounds that depend on memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub queue_bytes: usize,
    pub pending_connections: usize,
    /// What each peer-relay socket asks for in each direction.
    pub udp_socket_bytes: usize,
}

impl Budget {
    pub fn new(memory: Option<u64>, shards: usize) -> Self {
        let memory = memory.and_then(|bytes| usize::try_from(bytes).ok()).unwrap_or(usize::MAX);
        // A socket has two directions, and the kernel doubles what each asks for.
        let udp_socket_bytes = memory / UDP_SHARE / shards.max(1) / 4;
        Self {
            queue_bytes: (memory / QUEUE_SHARE).min(QUEUE_BUDGET_BYTES),
            pending_connections: (memory / PENDING_SHARE / PENDING_CONNECTION_BYTES)
                .clamp(1, PENDING_CONNECTIONS),
            udp_socket_bytes: udp_socket_bytes.clamp(*SOCKET_BYTES_RANGE.start(), RELAY_SOCKET_BYTES),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scarce_memory_shrinks_the_bounds() {
        let small = Budget { queue_bytes: 16 << 20, pending_connections: 512, udp_socket_bytes: 2 << 20 };
        assert_eq!(Budget::new(Some(64 << 20), 1), small);
        assert_eq!(Budget::new(Some(1 << 30), 4), Budget::new(None, 4));
    }
}
