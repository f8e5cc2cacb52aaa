//! STUN and the peer relay.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{KIB, MIB};
use crate::Rate;

/// What each peer-relay socket asks of the kernel, in each direction.
pub const RELAY_SOCKET_BYTES: usize = 8 * MIB;
/// What the operator may ask for instead.
pub const SOCKET_BYTES_RANGE: RangeInclusive<usize> = 64 * KIB..=512 * MIB;
/// The most that a STUN socket asks for.
pub const STUN_SOCKET_BYTES: usize = MIB;
/// The largest datagram, or train of them, that the kernel delivers.
pub const TRAIN_BYTES: usize = 64 * KIB;
/// Messages in one receive call while they are small.
pub const RECEIVE_MESSAGES: usize = 64;
/// Messages in one receive call however large they are.
pub const MIN_RECEIVE_MESSAGES: usize = 4;
/// What one receive call aims for, so that the bytes are still in the CPU's cache when they are sent.
pub const RECEIVE_BYTES: usize = 256 * KIB;
/// Full receive calls in a row, after which the rest of the shard gets a turn.
pub const RECEIVES_PER_TURN: usize = 4;
/// Runs of datagrams that are gathered before they are sent.
pub const SEND_RUNS: usize = 128;
/// Datagrams in one segmented send: the limit of kernels before 6.9.
pub const SEND_SEGMENTS: usize = 64;
/// Bytes in one segmented send: the largest UDP payload over IPv4.
pub const SEND_BYTES: usize = 65_507;

/// Peer-relay endpoints in one relay.
pub const MAX_ENDPOINTS: usize = 65_536;
/// Endpoints that one key may own.
pub const MAX_ENDPOINTS_PER_OWNER: usize = 1024;
/// Node keys that are recorded as parties to one endpoint, besides the pair that a library client names.
pub const MAX_PARTIES: usize = 8;
/// Addresses that the peer relay advertises. Clients try every one.
pub const MAX_ADVERTISED: usize = 32;
/// IPv6 interface addresses that are advertised from one /64.
pub const ADVERTISED_PER_SUBNET: usize = 2;
/// The pause between searches for the peer relay's addresses. NATs forget a mapping after as little as 30 s.
pub const DISCOVERY_INTERVAL: Duration = Duration::from_secs(20);
/// STUN servers that are remembered for one tailnet.
pub const STUN_SERVERS_KEPT: usize = 64;
/// STUN servers that one search asks.
pub const STUN_SERVERS_ASKED: usize = 3;
/// How long a STUN server's name may take to resolve.
pub const STUN_LOOKUP: Duration = Duration::from_secs(3);
/// Requests to one STUN server in one search.
pub const STUN_ATTEMPTS: usize = 4;
/// How long each of them waits for its response.
pub const STUN_WAIT: Duration = Duration::from_millis(750);
/// How long both sides have to bind.
pub const BIND_LIFETIME: Duration = Duration::from_secs(30);
/// How long either side of a bound endpoint may be silent.
pub const STEADY_STATE_LIFETIME: Duration = Duration::from_secs(5 * 60);
/// How often the secret behind challenges changes. The previous one still verifies.
pub const SECRET_ROTATION: Duration = Duration::from_secs(2 * 60);
/// The largest handshake datagram that is opened. Today's have 160 bytes.
pub const HANDSHAKE_BYTES: usize = KIB;
/// How often a busy shard lets go of the endpoints that have ended.
pub const ROUTE_SWEEP: Duration = Duration::from_secs(10);

/// The largest STUN request.
pub const STUN_REQUEST_BYTES: usize = 2 * KIB;
/// STUN replies to one IPv4 address or IPv6 /64. A client needs a few in 20 seconds, so this serves about
/// 10,000 behind one CGNAT address, and reflects under 2 Mbit/s at a forged one.
pub const STUN_REPLIES: Rate = Rate::new(2000, 4000);
/// Buckets that all STUN clients are hashed into.
pub const STUN_BUCKETS: usize = 8192;
/// Unknown attributes that a STUN error lists.
pub const STUN_UNKNOWN_ATTRIBUTES: usize = 8;
