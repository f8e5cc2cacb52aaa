//! Reaches a DERP server as a client, and holds the one HTTP client. Portable, and not a public API.
//!
//! [`Dialer::dial`] takes every step. A caller that reports on each, or that brings its own stream, takes
//! them one by one: [`connect_tcp`], [`Dialer::secure`], [`upgrade`] and [`login`]. Each is bounded in time.

mod backoff;
mod connect;
mod error;
mod frames;
mod head;
#[cfg(feature = "http-client")]
pub mod http_client;
mod login;
mod plain;
mod proxy;
mod proxy_variables;
mod tcp;
mod trust;
mod udp;
mod url;
mod websocket;

pub use backoff::Backoff;
pub use connect::{Dialer, Leaf, Stream, Transport, upgrade};
pub use error::{Error, Step};
pub use frames::{Frame, FrameReader};
pub use login::{Welcome, login};
pub use plain::{explain_tls, plain_io, plain_tls};
pub use proxy::{HttpProxy, basic_authorization};
pub use proxy_variables::https_proxy_for;
pub use tcp::{connect_tcp, source_address};
pub use trust::{Pin, Trust, is_issued_by_a_root};
pub use udp::{Arrivals, TrainSocket};
pub use url::ServerUrl;
