//! Internal to relayd: the key-to-session table.

mod account;
mod connection;
mod destinations;
mod endpoint;
mod endpoints;
mod flow;
pub mod ledger;
mod logins;
pub mod metering;
mod recipients;
mod table;
mod who;

pub use account::{Account, Connection, Review, Revocation, Ticket};
pub use connection::{ConnectionFlags, ConnectionOf, Route};
pub use destinations::Destinations;
pub use endpoint::{Bindings, Endpoint, EndpointEnd, EndpointImage, Heard, SideImage};
pub use endpoints::{AllocateError, Allocation, Endpoints};
pub use flow::{Activity, Flow, FlowEvent, FlowKind, FlowListener, Flows, Leg, Match, OpenFlow};
pub use ledger::{Journal, Protocol};
pub use logins::{AdmittedBy, Pass};
pub use relayd_steering::Way;
pub use table::Table;
pub use who::{RuleIndex, Selector, Who};
