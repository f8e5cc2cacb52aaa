//! What moves packets, on the shards.
//!
//! [`derp`] serves TCP. STUN, the peer relay, the hub and the forwards each give their verdicts to the one loop in [`udp`].
//! Once a UDP flow is proven, [`kernel`] forwards it without the shard.

pub(crate) mod derp;
mod forward;
mod forwards;
mod hub;
mod kernel;
pub(crate) mod peer_relay;
mod stun;
pub(crate) mod udp;

use std::net::SocketAddr;
use std::sync::Arc;

use self::forwards::Forwards;
use self::hub::HubService;
pub(crate) use self::hub::member_name;
pub(crate) use self::kernel::Kernel;
use self::peer_relay::PeerRelay;
pub(crate) use self::stun::Stun;
use self::udp::{UdpEnv, UdpService};
use crate::config::Config;
use crate::{Error, Stats};

/// Every UDP service. Only those that others must name have a field of their own.
pub(crate) struct UdpServices {
    /// Those that last as long as the relay.
    fixed: Vec<Arc<dyn UdpService>>,
    pub forwards: Forwards,
    pub stun: Arc<Stun>,
    pub peer_relay: Arc<PeerRelay>,
    pub hub: Option<Arc<HubService>>,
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
        let peer_relay = PeerRelay::bind(
            config.peer_relay.as_ref(),
            config.bridge,
            config.identity.host.as_ref(),
            stun.clone(),
            env,
        )?;
        let forwards = Forwards::new(&config.forwards, env)?;
        let hub = config.hub.as_ref().map(|options| HubService::bind(options, env)).transpose()?;
        let mut fixed: Vec<Arc<dyn UdpService>> = vec![peer_relay.clone(), stun.clone()];
        fixed.extend(hub.clone().map(|hub| hub as _));
        let ports =
            [peer_relay.port.address, hub.as_ref().and_then(|hub| hub.address())].into_iter().flatten();
        let ports = ports.chain(config.forwards.iter().map(|options| options.listen)).collect();
        let kernel = Kernel::new(config.kernel_forwarding, ports, env);
        Ok(Self { fixed, forwards, stun, peer_relay, hub, kernel })
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<dyn UdpService>> {
        self.fixed.iter().cloned().chain(self.forwards.all())
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        for service in self.all() {
            service.add_stats(stats);
        }
        self.forwards.add_removed(stats);
        self.kernel.add_stats(stats);
    }
}
