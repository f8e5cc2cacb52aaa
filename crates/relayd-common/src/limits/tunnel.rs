//! `relayd tunnel` and its key file.

use super::{KIB, MIB};

/// Peers of one tunnel. Each has a local socket and a buffer for one datagram.
pub const PEERS: usize = 256;
/// More than any UDP datagram holds.
pub const DATAGRAM_BYTES: usize = 64 * KIB;
/// What each local socket asks of the kernel, since WireGuard sends in bursts.
pub const SOCKET_BYTES: usize = 4 * MIB;
/// A key file.
pub const KEY_FILE_BYTES: usize = 4 * KIB;
