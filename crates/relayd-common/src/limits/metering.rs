//! Byte rates and the monthly quota.

use std::time::Duration;

use super::KIB;

/// How often shared rates are divided anew and usage is added up.
pub const TICK: Duration = Duration::from_millis(50);
/// How much of its share a key may save up.
pub const SHARE_BURST: Duration = Duration::from_millis(100);
/// The least that a key may save up, however low its rate.
pub const MIN_BURST_BYTES: usize = 16 * KIB;
/// How much of a shared rate may be saved up, and how soon an overdraft is made good.
pub const SHARED_BURST: Duration = Duration::from_millis(250);
/// How much overdraft a shared rate remembers.
pub const SHARED_DEBT: Duration = Duration::from_secs(10);
/// The part of a shared rate that is handed out even during an overdraft, so that light keys go on.
pub const SHARED_FLOOR: f64 = 0.25;
/// How long a paused sender waits before it looks whether its rate has changed.
pub const PAUSE_RECHECK: Duration = Duration::from_millis(250);

/// Bytes of disco a second that one key may send when nothing else passes.
pub const TRICKLE_RATE: usize = 2 * KIB;
/// The same at once.
pub const TRICKLE_BURST_BYTES: usize = 32 * KIB;
/// How many keys' trickle the mesh peers have together.
pub const MESH_TRICKLES: usize = 32;

/// Tenants that are metered apart, besides those with limits of their own. Any more count as one.
pub const METERED_TENANTS: usize = 1024;
/// How often changed usage is stored, which is what a crash may lose.
pub const SAVE_USAGE: Duration = Duration::from_secs(5);
/// Rules that go by machine, user or tag: limits, and blocks.
pub const MACHINE_RULES: usize = 1024;
/// Keys that stay under the rules for a name that they have had.
pub const HELD_NAMES: usize = 16_384;
/// Rows of usage in a month. Further machines are counted as `(others)`, which every quota still sees.
pub const USAGE_ROWS: usize = 1_000_000;
/// The same without a state directory, where the rows are in memory.
pub const USAGE_ROWS_IN_MEMORY: usize = 4096;
/// Keys without a name get no further row once the rows divided by this are taken, so that they leave room for machines.
pub const NAMELESS_PART: usize = 4;
/// Months of usage that are kept, at the least.
pub const USAGE_MONTHS: usize = 13;
