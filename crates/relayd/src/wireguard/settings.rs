use std::net::SocketAddr;

use crate::Builder;

#[derive(Clone, Default, PartialEq)]
pub(crate) struct WireGuardSettings {
    pub(super) forwards: Vec<ForwardSettings>,
    pub(super) hub: Option<SocketAddr>,
    /// Each member's group and public key.
    pub(super) members: Vec<(String, String)>,
}

#[derive(Clone, PartialEq)]
pub(super) struct ForwardSettings {
    pub listen: SocketAddr,
    pub target: String,
    pub any_udp: bool,
}

impl Builder {
    /// Forwards a UDP port to a WireGuard server at `host:port`. The host may be a name whose address changes.
    pub fn wireguard_forward(mut self, listen: SocketAddr, target: impl Into<String>) -> Self {
        self.0.wireguard.forwards.push(ForwardSettings { listen, target: target.into(), any_udp: false });
        self
    }

    /// The same for any protocol over UDP, such as AmneziaWG or OpenVPN.
    pub fn udp_forward(mut self, listen: SocketAddr, target: impl Into<String>) -> Self {
        self.0.wireguard.forwards.push(ForwardSettings { listen, target: target.into(), any_udp: true });
        self
    }

    /// Serves a hub on this UDP address, which its members set as their peers' `Endpoint`.
    pub fn wireguard_hub(mut self, address: SocketAddr) -> Self {
        self.0.wireguard.hub = Some(address);
        self
    }

    /// Adds a member to the hub, by its public key in base64. Only members of one group reach each other, and
    /// the group is their tenant.
    pub fn wireguard_peer(mut self, group: impl Into<String>, public_key: impl Into<String>) -> Self {
        self.0.wireguard.members.push((group.into(), public_key.into()));
        self
    }
}
