//! Every bound on a size, a count, a rate or a wait. `cargo xtask limits` writes them into `docs/limits.md`.

pub mod admin;
pub mod admission;
pub mod allocator;
pub mod certificate;
pub mod client;
pub mod derp;
pub mod dial;
pub mod front_door;
pub mod kernel;
pub mod ktls;
pub mod load;
pub mod memory;
pub mod mesh;
pub mod metering;
pub mod node;
pub mod operator;
pub mod problems;
pub mod restart;
pub mod shard;
pub mod site;
pub mod tailnet;
pub mod tunnel;
pub mod udp;
pub mod wakeups;
pub mod wireguard;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
