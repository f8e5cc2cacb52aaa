//! The client library.

use std::time::Duration;

use super::{KIB, MIB};
use crate::Rate;

/// Datagrams that wait for the DERP connection. While it is up senders then wait, and else the oldest goes.
pub const SEND_QUEUE: usize = 256;
/// The client's own messages that wait for the DERP connection.
pub const CONTROL_QUEUE: usize = 1024;
/// Datagrams that wait for the caller.
pub const RECEIVE_QUEUE: usize = 512;
/// How long a datagram from DERP waits for room among those.
pub const RECEIVE_WAIT: Duration = Duration::from_millis(100);
/// How long a datagram may wait for a login.
pub const BACKLOG_AGE: Duration = Duration::from_secs(5);
/// The size from which a write to the server takes no further datagrams.
pub const WRITE_BYTES: usize = 64 * KIB;
/// How long `close` waits for queued datagrams to leave and for the server to hang up.
pub const CLOSE_WAIT: Duration = Duration::from_secs(5);

/// The first and the longest pause before the server is dialled again.
pub const REDIAL: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];
/// How long after losing the relay a client expects it back, as from a restart.
pub const RESTART: Duration = Duration::from_secs(10);
/// The pause between dials meanwhile, while the port is closed.
pub const RESTART_REDIAL: Duration = Duration::from_millis(100);
/// Between pings to the server.
pub const SERVER_PING: Duration = Duration::from_secs(10);
/// How long the server may send nothing, or take over one write.
pub const SERVER_SILENCE: Duration = Duration::from_secs(25);

/// What each UDP socket asks of the kernel, in each direction.
pub const SOCKET_BYTES: usize = 2 * MIB;
/// The pause after a failed read from a UDP socket.
pub const READ_ERROR_PAUSE: Duration = Duration::from_millis(10);

/// Peers for which UDP is tried. Further ones use DERP.
pub const PEERS: usize = 1024;
/// How long a peer is remembered after the last datagram to or from it.
pub const PEER_IDLE: Duration = Duration::from_secs(120);
/// New peers, each of which costs a key agreement. The caller and strangers each have this rate.
pub const NEW_PEERS: Rate = Rate::new(200, PEERS as u64);
/// Hellos and offers from one peer that are acted on.
pub const PEER_MESSAGES: Rate = Rate::new(10, 20);
/// Between looks at the timers, while there is a peer.
pub const TICK: Duration = Duration::from_millis(50);

/// The first and the longest pause between attempts to get an endpoint.
pub const ASK: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// The longest such pause while the server answers. It keeps an endpoint that nobody can bind from expiring.
pub const ASK_AGAIN: Duration = Duration::from_secs(10);
/// How long the side with the greater key waits before it asks, so that only one side does.
pub const ASK_TIE_BREAK: Duration = Duration::from_millis(500);
/// Unanswered requests in a row after which the log says so.
pub const ASKS_UNTIL_LOGGED: u32 = 3;
/// How long an endpoint is kept that neither works nor is offered again.
pub const ENDPOINT_KEPT: Duration = Duration::from_secs(60);

/// Between probes of a path that works.
pub const PROBE: Duration = Duration::from_secs(1);
/// Between probes once one is unanswered.
pub const PROBE_AGAIN: Duration = Duration::from_millis(250);
/// How long after a probe was sent its answer keeps a path in use.
pub const PATH_TRUSTED: Duration = Duration::from_millis(2500);
/// How long before that ends the client binds again, in case its address has changed.
pub const EARLY_BIND: Duration = Duration::from_millis(500);
/// The first and the longest pause between binds and probes on a path that does not work.
pub const SEARCH: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];

/// The payload that any UDP path is taken to carry: it fits IPv6's minimum MTU.
pub const SAFE_PAYLOAD: usize = 1200;
/// The largest payload for which a path is probed: it fills an IPv4 packet of 1,500 bytes.
pub const LARGEST_UDP_PAYLOAD: usize = 1464;
/// How long after the last payload between those two its size is still probed.
pub const SIZE_PROBED: Duration = Duration::from_secs(30);
