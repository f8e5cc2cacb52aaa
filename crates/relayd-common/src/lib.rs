//! What every part of relayd shares: limits, time, counters and buffers. Not a public API.

mod bucket;
mod budget;
mod counter;
pub mod limits;
mod moment;
pub mod offload;
mod path;
mod pool;
mod share;
pub mod shortage;
pub mod sync;
mod tcp_info;
pub mod tenant;
pub mod text;
mod tls_mode;

pub use bucket::{Bucket, Rate};
pub use budget::{Budget, PENDING_BUFFER_BYTES, Resources, TCP_FLOOR_BYTES, leaves_room};
pub use counter::{Counter, Reason, Tally, Volume};
pub use moment::Moment;
pub use path::{UdpPath, is_private, network};
pub use pool::{BUFFER_SIZES, Pool, READ_BYTES, Reserve, WRITE_BUFFERS, WRITE_BYTES};
pub use share::{Charge, Share};
pub use tcp_info::TcpInfo;
pub use tls_mode::TlsMode;
