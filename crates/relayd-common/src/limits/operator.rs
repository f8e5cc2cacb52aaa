//! The config file, the log, the status page and `relayd doctor`.

use std::time::Duration;

use super::MIB;
use crate::Rate;

/// A config file, or a file that holds a token or a secret.
pub const CONFIG_FILE_BYTES: usize = MIB;
/// Log lines of one kind, at level `info` and above. Further ones are counted and left out.
pub const LOG_LINES: Rate = Rate::new(20, 200);
/// Lines about refused logins, and again about denied endpoints, which anyone can cause. The metrics count them all.
pub const REFUSAL_LINES: Rate = Rate::per_minute(1, 20);
/// Log lines that wait for standard error. Further ones are counted and left out.
pub const LOG_BACKLOG: usize = 4096;
/// Between two reports of lines that were left out.
pub const LOG_REPORT: Duration = Duration::from_secs(1);
/// How long the last log lines may hold up the exit.
pub const LOG_FLUSH: Duration = Duration::from_secs(2);
/// How long a shard may take to answer `/healthz`.
pub const HEALTH_WAIT: Duration = Duration::from_secs(3);
/// Between two points of the status page's charts.
pub const SAMPLE: Duration = Duration::from_secs(5);
/// Points that those charts keep.
pub const SAMPLES: usize = 720;
/// The shortest and the longest time over which a client's rate is measured.
pub const RATE_WINDOW: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(10)];
/// Clients, and endpoints, that the status lists: the busiest.
pub const STATUS_ROWS: usize = 200;
/// Top talkers that it lists.
pub const TOP_TALKERS: usize = 10;
/// The admin listener's answer to `relayd status` or `relayd doctor`.
pub const ADMIN_REPLY_BYTES: usize = 256 * MIB;
/// Guest keys that are valid at once. A further request gets 503.
pub const GUESTS: usize = 32;
/// How long a guest key is valid. Its connections are then closed.
pub const GUEST_LIFETIME: Duration = Duration::from_secs(30);
/// How long the doctor waits for a packet over DERP.
pub const DOCTOR_WAIT: Duration = Duration::from_secs(3);
/// The doctor's tries at one UDP address.
pub const DOCTOR_ATTEMPTS: usize = 3;
/// Advertised addresses that the doctor tries.
pub const DOCTOR_ADDRESSES: usize = 8;
/// How long `doctor --speed` sends on each path.
pub const SPEED_TIME: Duration = Duration::from_secs(3);
/// The packets that it keeps in flight.
pub const SPEED_WINDOW: u64 = 512;
/// How long a flow may be silent and still count as the path in use.
pub const PATH_IN_USE: Duration = Duration::from_secs(10);
/// The part of a certificate's life below which the doctor warns. Renewal is due at a third.
pub const CERTIFICATE_OVERDUE: f64 = 0.2;
/// An open-file limit below this gets a warning.
pub const FEW_FILES: f64 = 8192.0;
/// The part of that limit above which its use gets one.
pub const FILES_NEARLY_USED: f64 = 0.8;
