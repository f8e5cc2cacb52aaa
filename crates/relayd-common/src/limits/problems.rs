//! How much evidence makes a problem, and how long it counts.

use std::time::Duration;

/// Between two looks at the evidence.
pub const LOOK: Duration = Duration::from_secs(5);
/// How long an event, such as a refusal or an endpoint that nobody bound, keeps its problem raised.
pub const RECENT: Duration = Duration::from_secs(45);
/// How long clients may take to bind an endpoint, and a member or a target to answer.
pub const ANSWER_TIME: Duration = Duration::from_secs(10);
/// How long nodes may take to arrive after a start, a change of the DERP map, or coming online.
pub const ARRIVAL_TIME: Duration = Duration::from_secs(20);
/// How long nodes may send without asking STUN. A busy one asks every 20 to 26 s.
pub const STUN_SILENCE: Duration = Duration::from_secs(40);
/// How long a bind, or a STUN request from an address, shows that UDP gets through.
pub const UDP_PROOF: Duration = Duration::from_secs(10 * 60);
/// Slots in which the time of each address's last STUN request is kept.
pub const STUN_SOURCES: usize = 4096;
/// Refused keys that are remembered.
pub const REFUSED_KEYS: usize = 64;
/// Refusals of one key that make it a problem.
pub const REFUSALS: u32 = 2;
/// Problems of one kind that are listed.
pub const PROBLEMS_OF_A_KIND: usize = 10;
