//! Keys, boxes and the formats that relayd reads and writes. No state and no I/O. Not a public API.

pub mod allocation;
pub mod derp;
pub mod disco;
pub mod finding;
pub mod geneve;
pub mod key;
pub mod machine;
pub mod members;
pub mod month;
pub mod status;
pub mod stun;
pub mod usage_csv;
pub mod wireguard;
