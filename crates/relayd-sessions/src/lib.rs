//! Internal to relayd: the key-to-session table.

mod account;
mod connection;
mod destinations;
mod endpoint;
mod endpoints;
mod flow;
mod flows;
pub mod ledger;
mod logins;
pub mod metering;
mod pass;
mod recipients;
mod review;
mod route;
mod table;
mod ticket;
mod who;

pub use account::{Account, Connection};
pub use connection::{ConnectionFlags, ConnectionOf};
pub use destinations::Destinations;
pub use endpoint::{Bindings, Endpoint, EndpointEnd, EndpointImage, SideImage};
pub use endpoints::{AllocateError, Allocation, Endpoints};
pub use flow::{Activity, Flow, FlowKind, Leg, Match};
pub use flows::{FlowEvent, FlowListener, Flows, OpenFlow};
pub use ledger::{Journal, Protocol};
pub use pass::{AdmittedBy, Pass};
pub use review::{Review, Revocation};
pub use route::Route;
pub use table::Table;
pub use ticket::Ticket;
pub use who::{RuleIndex, Selector, Who};
