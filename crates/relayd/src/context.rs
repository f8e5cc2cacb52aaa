use std::sync::{Arc, OnceLock};

use relayd_runtime::{Clock, Driver};
use relayd_sessions::Table;
use relayd_wire::status::Condition;
use tokio::runtime::Handle;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::admission::Admission;
use crate::budget::Shares;
use crate::builder::Settings;
use crate::derp::Derp;
use crate::front_door::Proxies;
use crate::history::History;
use crate::identity::Identity;
use crate::ktls::Offload;
use crate::metering::Metering;
use crate::tailnet::Tailnets;
use crate::udp::Udp;
use crate::{Addresses, Event};

/// What the handle, the front door and the shards of one relay share.
pub(crate) struct Context {
    pub settings: Settings,
    pub addresses: Addresses,
    /// What the host granted at the start.
    pub conditions: Vec<Condition>,
    pub front_door: OnceLock<Handle>,
    pub identity: Identity,
    /// None if no connection will use kernel TLS.
    pub ktls: Option<Offload>,
    pub proxies: Proxies,
    pub driver: Driver,
    pub shards: usize,
    pub shares: Shares,
    pub clock: Clock,
    pub table: Arc<Table>,
    pub tailnets: Tailnets,
    pub admission: Admission,
    pub allocator: crate::allocator::Allocator,
    pub mesh: crate::mesh::Mesh,
    pub site: crate::site::Site,
    pub wireguard: crate::wireguard::WireGuard,
    pub history: History,
    pub derp: Derp,
    pub udp: Udp,
    pub metering: Metering,
    pub events: broadcast::Sender<Event>,
    /// Cancelled when the relay begins to shut down.
    pub stopping: CancellationToken,
}

impl Context {
    pub fn announce(&self, event: Event) {
        // An error means that nobody is subscribed.
        let _ = self.events.send(event);
    }
}
