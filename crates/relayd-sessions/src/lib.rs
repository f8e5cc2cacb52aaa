//! Internal to relayd: the key-to-session table.

mod account;
mod connection;
mod destinations;
mod endpoint;
mod endpoints;
pub mod metering;
mod pass;
mod route;
mod table;

pub use account::Account;
pub use connection::{Connection, Traits};
pub use destinations::Destinations;
pub use endpoint::{Endpoint, EndpointEnd, Snapshot};
pub use endpoints::{AllocateError, Allocation, Endpoints};
pub use pass::{Grounds, Pass};
pub use route::Route;
pub use table::Table;
