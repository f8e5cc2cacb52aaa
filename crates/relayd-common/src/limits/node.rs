//! The relay as a node of a tailnet.

use std::time::Duration;

use crate::Rate;

/// Tailnets in one relay.
pub const MAX_TAILNETS: usize = 256;
/// How long an unknown key waits for a netmap that lists it. A new node can outrun the news of itself.
pub const NEWCOMER_GRACE: Duration = Duration::from_secs(3);
/// Between checks for nodes whose keys have expired.
pub const EXPIRY_CHECK: Duration = Duration::from_secs(10);
/// Boxes from nodes without a grant that are opened, only to report the denial.
pub const DENIALS_OPENED: Rate = Rate::new(50, 200);
/// Ended endpoints and denied requests that are remembered.
pub const ENDPOINT_HISTORY: usize = 256;

/// DERP servers that are tried in the search for a home region.
pub const HOME_PROBES: usize = 128;
/// How long one of them may take to answer.
pub const HOME_PROBE: Duration = Duration::from_secs(3);
/// The first and the longest pause before the home region is dialled again.
pub const HOME_RETRY: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];
/// How long the home region may send nothing, not even a keep-alive.
pub const HOME_SILENCE: Duration = Duration::from_secs(130);
/// How long a write to the home region may take.
pub const HOME_WRITE: Duration = Duration::from_secs(10);
/// How long the node stays reachable in a region that is no longer its home.
pub const FORMER_HOME: Duration = Duration::from_secs(10 * 60);
/// Such regions at once.
pub const FORMER_HOMES: usize = 2;
