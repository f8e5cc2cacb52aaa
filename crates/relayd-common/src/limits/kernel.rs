//! Forwarding in the kernel.

use std::time::Duration;

/// Flows in the kernel, if the memory budget has room for them. Any more stay with the shards.
pub const KERNEL_FLOWS: usize = 16_384;
/// How often the counts of the flows that carry something are read.
pub const POLL: Duration = Duration::from_secs(1);
/// The same while a rate or a quota is set.
pub const POLL_LIMITED: Duration = Duration::from_millis(20);
/// How long after the kernel last forwarded for it a side has a part of its payer's allowance.
pub const ACTIVE: Duration = Duration::from_secs(2);
/// The least time between two looks at the host's interfaces.
pub const NETWORK_CHECK: Duration = Duration::from_millis(100);
