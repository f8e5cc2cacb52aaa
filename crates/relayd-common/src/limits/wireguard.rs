//! The WireGuard forwarder and hub.

use std::time::Duration;

use super::MIB;
use crate::Rate;

/// Forwarded ports in one relay.
pub const FORWARDS: usize = 64;
/// Clients that a forwarded port serves on one shard. Each has a socket, and all together get at most half of
/// the descriptors that clients may hold.
pub const CLIENTS: usize = 16_384;
/// Of those, the ones from one IPv4 address or IPv6 /64.
pub const CLIENTS_PER_IP: usize = 1024;
/// How long a client and its target may both be silent.
pub const CLIENT_IDLE: Duration = Duration::from_secs(180);
/// Of the clients, those that the target has never answered.
pub const UNANSWERED: usize = 256;
/// Those of them from one IP address.
pub const UNANSWERED_PER_IP: usize = 32;
/// How long such a client may be silent. It outlasts the usual keep-alive of 25 s.
pub const UNANSWERED_IDLE: Duration = Duration::from_secs(30);
/// How long such a client keeps its place when a newcomer wants it: enough for an answer to arrive.
pub const UNANSWERED_GRACE: Duration = Duration::from_millis(500);
/// What each client's socket to the target asks of the kernel.
pub const UPSTREAM_SOCKET_BYTES: usize = 4 * MIB;
/// Between a forwarded port's checks for idle clients, and the hub's for old handshakes and links.
pub const SWEEP: Duration = Duration::from_secs(5);

/// Between look-ups of a target's name.
pub const RESOLVE: Duration = Duration::from_secs(60);
/// The least time between look-ups, which unanswered handshakes bring forward.
pub const RESOLVE_SOONEST: Duration = Duration::from_secs(2);
/// How long a look-up may take.
pub const RESOLVE_TIME: Duration = Duration::from_secs(10);
/// How long a handshake waits before it counts as unanswered. WireGuard retries after 5 s.
pub const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(4);
/// Addresses of a target's name that are tried side by side.
pub const TARGET_ADDRESSES: usize = 4;
/// How long another address must answer, while one that has worked does not, to take its place.
pub const RIVAL_LEAD: Duration = Duration::from_secs(1);

/// Members of the hub. Each initiation is checked against every one.
pub const MEMBERS: usize = 4096;
/// Handshake messages from one IPv4 address or IPv6 /64.
pub const HANDSHAKES_PER_SOURCE: Rate = Rate::new(200, 1000);
/// Buckets that those sources are hashed into.
pub const SOURCE_BUCKETS: usize = 4096;
/// How many messages an initiation that is for no member counts as.
pub const BAD_MAC_COST: u64 = 100;
/// Initiations a second from addresses that no member is known at.
pub const STRANGER_INITIATIONS: u64 = 1000;
/// The MACs that they may cost together in a second.
pub const STRANGER_MACS: u64 = 300_000;
/// Addresses of one group that recently sent a valid initiation.
pub const CALLERS: usize = 128;
/// Those of them from one IP address.
pub const CALLERS_PER_IP: usize = 64;
/// What counts as recent.
pub const CALLER_LIFETIME: Duration = Duration::from_secs(30);
/// Copies of initiations to one group's callers.
pub const FAN_OUT: Rate = Rate::new(2000, 20_000);
/// An initiation from the same address for the same member within this time is a retry.
pub const RETRY_WINDOW: Duration = Duration::from_secs(20);
/// Retries that are all copied to the group.
pub const EAGER_RETRIES: u32 = 6;
/// The first and the longest pause between copies after those.
pub const FAN_OUT_PAUSE: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// Addresses that a member may have moved to, because its data came from there.
pub const ROAM_CANDIDATES: usize = 4;
/// Initiations that wait for a response.
pub const OFFERS: usize = 32_768;
/// How long they and unconfirmed links last.
pub const OFFER_LIFETIME: Duration = Duration::from_secs(10);
/// Sessions that may share an index at one address. Each gets a copy of the other's packets and ignores it.
pub const COLLISIONS: usize = 4;
/// Links in the hub, of which a session has two.
pub const LINKS: usize = 262_144;
/// WireGuard uses a session for at most 180 s.
pub const LINK_LIFETIME: Duration = Duration::from_secs(190);
