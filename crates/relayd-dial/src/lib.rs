//! Reaches a DERP server as a client. Portable, and not a public API.
//!
//! [`Dialer::dial`] takes every step. A caller that reports on each, or that brings its own stream, takes
//! them one by one: [`connect_tcp`], [`Dialer::secure`], [`upgrade`] and [`login`]. Each is bounded in time.

mod backoff;
mod connect;
mod error;
mod frames;
mod head;
mod leaf;
mod login;
mod proxy;
mod trust;
mod upgrade;
mod url;
mod verify;

pub use backoff::Backoff;
pub use connect::{Dialer, Transport, connect_tcp, explain_tls};
pub use error::{Error, Step};
pub use frames::{Frame, FrameReader};
pub use leaf::Leaf;
pub use login::{Welcome, login};
pub use proxy::{HttpProxy, basic_authorization};
pub use trust::{Pin, Trust};
pub use upgrade::upgrade;
pub use url::ServerUrl;
