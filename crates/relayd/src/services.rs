//! The running services, as the handle holds them. No service sees this.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use crate::Addresses;
use crate::base::core::Core;
use crate::base::identity::Identity;
use crate::base::metering::Metering;
use crate::config::Settings;
use crate::control::Control;
use crate::dataplane::UdpServices;
use crate::dataplane::derp::Derp;
use crate::dataplane::udp::UdpService;
use crate::flow_store::FlowStore;
use crate::report::admin::Token;
use crate::report::{Monitor, Reporter};

pub(crate) struct Services {
    /// As they were at the start.
    pub settings: Settings,
    pub addresses: Addresses,
    pub core: Arc<Core>,
    pub identity: Arc<Identity>,
    pub metering: Arc<Metering>,
    pub derp: Arc<Derp>,
    pub udp: Arc<UdpServices>,
    pub control: Control,
    pub reporter: Arc<Reporter>,
    pub monitor: Arc<Monitor>,
    pub flow_store: Arc<FlowStore>,
    pub admin_token: Arc<Token>,
    #[cfg(feature = "tailnet")]
    pub tailnet: Arc<crate::control::tailnet::Handles>,
    /// The settings in force. A reload holds the lock throughout.
    pub applied: Mutex<Settings>,
    /// For each shard, the UDP services that a reload has added.
    pub added_services: Vec<mpsc::Sender<Arc<dyn UdpService>>>,
    pub front_door: OnceLock<Handle>,
}
