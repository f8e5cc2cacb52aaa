//! Forwarding in the kernel.

use std::time::Duration;

/// Flows in the kernel, if the memory budget has room for them. Any more stay with the shards.
pub const KERNEL_FLOWS: usize = 16_384;
/// Senders that the program remembers, to show that the host does no NAT for them.
pub const SEEN_ADDRESSES: u32 = 4096;
/// How long the kernel forwards a flow without hearing from relayd.
pub const LEASE: Duration = Duration::from_secs(10);
/// How often the program's counts are read and its leases renewed, while there are flows.
pub const POLL: Duration = Duration::from_secs(1);
/// The same while a rate or a quota is set.
pub const POLL_LIMITED: Duration = Duration::from_millis(20);
/// How long after its last datagram a side has a part of its payer's allowance.
pub const ACTIVE: Duration = Duration::from_secs(2);
/// How often one datagram in each direction of a forward goes through the host's stack, to keep conntrack informed.
pub const DETOUR: Duration = Duration::from_secs(15);
/// Busy flows whose routes are looked up again each second.
pub const ROUTE_CHECKS: usize = 256;
/// The least time between two looks at the host's interfaces and routes.
pub const NETWORK_CHECK: Duration = Duration::from_millis(100);
