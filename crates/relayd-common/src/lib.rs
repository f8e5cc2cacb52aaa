//! What every part of relayd shares: limits, time, counters and buffers. Not a public API.

mod bucket;
mod counter;
pub mod limits;
mod moment;
mod path;
mod pool;
pub mod shortage;
pub mod sync;
pub mod tenant;
pub mod text;
mod tls_mode;

pub use bucket::{Bucket, Rate};
pub use counter::{Counter, Reason, Tally, Volume};
pub use moment::Moment;
pub use path::UdpPath;
pub use pool::{Pool, Reserve};
pub use tls_mode::TlsMode;
