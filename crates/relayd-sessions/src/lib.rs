//! Internal to relayd: the key-to-session table.

mod account;
mod connection;
mod destinations;
mod endpoint;
mod endpoints;
mod logins;
pub mod metering;
mod pass;
mod recipients;
mod review;
mod route;
mod table;
mod ticket;

pub use account::Account;
pub use connection::{Connection, Traits};
pub use destinations::Destinations;
pub use endpoint::{Endpoint, EndpointEnd, Snapshot};
pub use endpoints::{AllocateError, Allocation, Endpoints};
pub use pass::{Grounds, Pass};
pub use review::{Review, Revocation};
pub use route::Route;
pub use table::Table;
pub use ticket::Ticket;
