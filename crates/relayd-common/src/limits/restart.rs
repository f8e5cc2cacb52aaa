//! Flows that outlive the process, and reloads.

use std::time::Duration;

use super::KIB;

/// The pause between a change of the flows and storing them.
pub const SAVE_DELAY: Duration = Duration::from_millis(500);
/// How often flows that have only carried traffic are stored, so that a crash loses little of when each was last heard.
pub const SAVE_REFRESH: Duration = Duration::from_secs(30);
/// The time out of service after which stored flows are stale. No flow lasts so long in silence.
pub const FLOWS_AGE: Duration = Duration::from_secs(10 * 60);
/// How far the clock may have been set back since they were stored.
pub const CLOCK_SLACK: Duration = Duration::from_secs(2);
/// VNIs and Lamport IDs that a new process skips, since a crash may have lost the last that were given out.
pub const SKIPPED_IDS: u32 = 65_536;
/// How long the start waits for restored endpoints' keys to be admitted again. The rest follow as they are.
pub const RESTORE_WAIT: Duration = Duration::from_millis(500);
/// How long `relayd reload` waits for the outcome.
pub const RELOAD_WAIT: Duration = Duration::from_secs(60);
/// That outcome.
pub const RELOAD_REPLY_BYTES: usize = 64 * KIB;
