//! What moves packets, on the shards.

pub(crate) mod derp;
mod forward;
mod hub;
mod kernel;
pub(crate) mod peer_relay;
mod stun;
pub(crate) mod udp;

use std::net::SocketAddr;
use std::sync::Arc;

use self::forward::Forward;
use self::hub::HubService;
use self::kernel::Kernel;
use self::peer_relay::PeerRelay;
pub(crate) use self::stun::Stun;
use self::udp::{UdpEnv, UdpService};
use crate::Error;
use crate::config::Config;

/// Every UDP service. Only those that others must name have a field of their own.
pub(crate) struct UdpServices {
    pub all: Vec<Arc<dyn UdpService>>,
    pub stun: Arc<Stun>,
    pub peer_relay: Arc<PeerRelay>,
    pub hub_address: Option<SocketAddr>,
    pub kernel: Kernel,
}

impl UdpServices {
    /// The ports that [`Self::bind`] will want, each by its service's name in messages.
    pub fn ports(config: &Config) -> Vec<(&'static str, Option<SocketAddr>)> {
        let mut ports = vec![
            (stun::NAME, config.stun),
            (peer_relay::NAME, config.peer_relay.as_ref().map(|options| options.listen)),
            (hub::NAME, config.hub.as_ref().map(|options| options.listen)),
        ];
        ports.extend(config.forwards.iter().map(|options| (forward::NAME, Some(options.listen))));
        ports
    }

    /// May wait for DNS.
    pub fn bind(config: &Config, env: &UdpEnv) -> Result<Self, Error> {
        let stun = Stun::bind(config.stun, env)?;
        let peer_relay = PeerRelay::bind(config.peer_relay.as_ref(), config.identity.host.as_ref(), env)?;
        let mut all: Vec<Arc<dyn UdpService>> = vec![peer_relay.clone(), stun.clone()];
        for options in &config.forwards {
            all.push(Forward::bind(options, env)?);
        }
        let hub = config.hub.as_ref().map(|options| HubService::bind(options, env)).transpose()?;
        let hub_address = hub.as_ref().and_then(|hub| hub.address());
        all.extend(hub.map(|hub| hub as Arc<dyn UdpService>));
        let ports: Vec<_> = all.iter().filter_map(|service| service.forwarding_port()).collect();
        let kernel = Kernel::start(config.kernel_forwarding, &ports, env)?;
        Ok(Self { all, stun, peer_relay, hub_address, kernel })
    }
}
