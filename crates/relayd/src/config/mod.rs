//! Each service's options, parsed once into valid values. Parsing reads no file of the operator's.

mod access;
mod derp;
mod mesh;
mod metering;
mod runtime;
mod settings;
mod site;
#[cfg(feature = "tailnet")]
mod tailnet;
mod udp;

use std::net::SocketAddr;

use relayd_common::offload::Offloads;

pub(crate) use self::access::{AdminOptions, AdmissionOptions};
pub(crate) use self::derp::{DerpOptions, ProxyOptions, Timeouts, derp_map};
pub(crate) use self::mesh::{MeshOptions, MeshPeer};
pub(crate) use self::metering::MeteringOptions;
pub(crate) use self::runtime::{IdentityOptions, RuntimeOptions, StateOptions};
pub(crate) use self::settings::{ForwardSetting, Settings, Tenanted};
pub(crate) use self::site::{BootstrapName, SiteOptions, VarzOptions};
#[cfg(test)]
pub(crate) use self::udp::parse_advertised;
pub(crate) use self::udp::{ForwardOptions, HubOptions, PeerRelayOptions};
use crate::{Error, KernelForwarding, UdpOffload};

pub(crate) struct Config {
    pub runtime: RuntimeOptions,
    pub state: StateOptions,
    pub identity: IdentityOptions,
    pub admin: Option<AdminOptions>,
    pub derp: DerpOptions,
    pub http: Option<SocketAddr>,
    pub proxies: ProxyOptions,
    pub site: SiteOptions,
    pub stun: Option<SocketAddr>,
    pub peer_relay: Option<PeerRelayOptions>,
    pub forwards: Vec<ForwardOptions>,
    pub hub: Option<HubOptions>,
    pub bridge: crate::Bridging,
    pub kernel_forwarding: KernelForwarding,
    pub offloads: Offloads,
    pub mesh: MeshOptions,
    pub database: Option<relayd_fleet::Address>,
    pub metering: MeteringOptions,
    pub admission: AdmissionOptions,
    pub allocate_for_anyone: bool,
    #[cfg(feature = "tailnet")]
    pub tailnets: Vec<crate::Tailnet>,
}

impl Config {
    pub fn has_tailnets(&self) -> bool {
        #[cfg(feature = "tailnet")]
        return !self.tailnets.is_empty();
        #[cfg(not(feature = "tailnet"))]
        false
    }

    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        let config = Self {
            runtime: RuntimeOptions::parse(settings)?,
            state: StateOptions::of(settings),
            admin: AdminOptions::parse(settings)?,
            peer_relay: PeerRelayOptions::parse(settings)?,
            forwards: ForwardOptions::parse(settings)?,
            hub: HubOptions::parse(settings)?,
            kernel_forwarding: settings.kernel_forwarding,
            bridge: settings.bridge,
            offloads: match settings.udp_offload {
                UdpOffload::Auto => Offloads::of_kernel(&relayd_runtime::host::kernel_release()),
                UdpOffload::On => Offloads::ALL,
                UdpOffload::Off => Offloads::NONE,
            },
            derp: DerpOptions::parse(settings)?,
            http: settings.http,
            stun: settings.stun,
            proxies: ProxyOptions::parse(settings)?,
            site: SiteOptions::parse(settings)?,
            mesh: MeshOptions::parse(settings)?,
            database: (settings.database.as_deref())
                .map(|url| relayd_fleet::Address::parse(url, settings.database_password.as_deref()))
                .transpose()
                .map_err(crate::api::invalid)?,
            metering: MeteringOptions::parse(settings)?,
            allocate_for_anyone: settings.allocate_for_anyone,
            identity: IdentityOptions::parse(settings)?,
            #[cfg(feature = "tailnet")]
            tailnets: tailnet::parse(settings)?,
            admission: AdmissionOptions::parse(settings)?,
        };
        derp::parse(settings).map(|_| config)
    }
}
