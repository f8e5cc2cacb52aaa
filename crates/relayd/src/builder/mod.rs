//! The builder's methods. Each only stores its argument, which [`crate::config`] checks.

mod admission;
mod derp_map;
mod site;
mod tuning;

use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use crate::config::{ForwardSetting, Settings};
use crate::{Limits, ProxyHeader, Tls};

/// Describes a relay and starts it. Every service is off until it is given an address.
///
/// Port 0 picks a free port. The address `[::]` means every interface, IPv4 included, and also works on
/// a host without IPv6.
#[derive(Clone)]
#[must_use]
pub struct Builder(pub(crate) Settings);

/// Leaves the secrets out.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("hostname", &self.0.hostname).finish_non_exhaustive()
    }
}

impl Builder {
    /// The DNS name or IP address at which clients reach this host.
    pub fn hostname(mut self, hostname: impl Into<String>) -> Self {
        self.0.hostname = Some(hostname.into());
        self
    }

    /// Serves DERP on this TCP address.
    pub fn derp(mut self, address: SocketAddr) -> Self {
        self.0.derp = Some(address);
        self
    }

    /// Chooses the DERP listener's certificate.
    pub fn tls(mut self, tls: Tls) -> Self {
        self.0.tls = tls;
        self
    }

    /// Serves STUN on this UDP address.
    pub fn stun(mut self, address: SocketAddr) -> Self {
        self.0.stun = Some(address);
        self
    }

    /// Serves the peer relay on this UDP address.
    pub fn peer_relay(mut self, address: SocketAddr) -> Self {
        self.0.peer_relay = Some(address);
        self
    }

    /// Adds a `host:port` at which clients reach the peer relay, in place of those it finds by itself.
    pub fn advertise(mut self, host_and_port: impl Into<String>) -> Self {
        self.0.advertise.push(host_and_port.into());
        self
    }

    /// Serves health, metrics and the admin API on this TCP address. Beyond loopback it needs a token.
    pub fn admin(mut self, address: SocketAddr) -> Self {
        self.0.admin = Some(address);
        self
    }

    /// The bearer token that the admin listener asks for. Without it the relay makes one, which it keeps in the state
    /// directory and [`Relay::admin_token`](crate::Relay::admin_token) returns.
    pub fn admin_token(mut self, token: impl Into<String>) -> Self {
        self.0.admin_token = Some(token.into());
        self
    }

    /// Where keys and certificates are kept. Without it the relay has a new identity at every start.
    pub fn state_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.state_dir = Some(directory.into());
        self
    }

    /// Gives a socket that already listens, such as one from systemd, to the TCP service that is set to its
    /// address. One that no service is set to fails the start.
    pub fn inherit_listener(mut self, listener: TcpListener) -> Self {
        self.0.inherited.push(Arc::new(listener));
        self
    }

    /// Serves plain HTTP on this TCP address, usually port 80: ACME's HTTP-01 challenge, the clients'
    /// captive-portal check, and a redirect to HTTPS.
    pub fn http(mut self, address: SocketAddr) -> Self {
        self.0.http = Some(address);
        self
    }

    /// Keeps the DERP server's key in the JSON file that derper takes as `-c`, and not in the state
    /// directory. A missing file is made.
    pub fn derper_key_file(mut self, file: impl Into<PathBuf>) -> Self {
        self.0.key_file = Some(file.into());
        self
    }

    /// Adds an IP address or a CIDR range of proxies in front of DERP. It needs [`Self::proxy_header`].
    pub fn trusted_proxy(mut self, range: impl Into<String>) -> Self {
        self.0.trusted_proxies.push(range.into());
        self
    }

    /// Takes clients' addresses from this header alone, and only from a [`Self::trusted_proxy`].
    pub fn proxy_header(mut self, header: ProxyHeader) -> Self {
        self.0.proxy_header = Some(header);
        self
    }

    /// The secret that the servers of a region share: 64 hexadecimal digits. Whoever has it can see who is
    /// connected, send under any key, and close any client.
    pub fn mesh_key(mut self, key: impl Into<String>) -> Self {
        self.0.mesh_key = Some(key.into());
        self
    }

    /// Adds a server of the region: `[https://|http://]HOST[:PORT][/DIAL_HOST][#PIN]`. Every address of the
    /// name gets a link, so one entry can stand for the whole region, this relay included.
    pub fn mesh_with(mut self, peer: impl Into<String>) -> Self {
        self.0.mesh_with.push(peer.into());
        self
    }

    /// Forwards a UDP port to a WireGuard server at `host:port`. The host may be a name whose address changes.
    pub fn wireguard_forward(mut self, listen: SocketAddr, target: impl Into<String>) -> Self {
        self.0.forwards.push(ForwardSetting { listen, target: target.into(), any_udp: false });
        self
    }

    /// The same for any protocol over UDP, such as AmneziaWG or OpenVPN.
    pub fn udp_forward(mut self, listen: SocketAddr, target: impl Into<String>) -> Self {
        self.0.forwards.push(ForwardSetting { listen, target: target.into(), any_udp: true });
        self
    }

    /// Serves a hub on this UDP address, which its members set as their peers' `Endpoint`.
    pub fn wireguard_hub(mut self, address: SocketAddr) -> Self {
        self.0.hub = Some(address);
        self
    }

    /// Adds a member to the hub, by its public key in base64. Only members of one group reach each other, and
    /// the group is their tenant. `NAME=KEY` gives it a name.
    pub fn wireguard_peer(mut self, group: impl Into<String>, public_key: impl Into<String>) -> Self {
        self.0.hub_members.push((group.into(), public_key.into()));
        self
    }

    /// Sets every rate and quota.
    pub fn limits(mut self, limits: Limits) -> Self {
        self.0.limits = limits;
        self
    }

    /// Joins a tailnet. Call it again for each further one.
    #[cfg(feature = "tailnet")]
    pub fn tailnet(mut self, tailnet: crate::Tailnet) -> Self {
        self.0.tailnets.push(tailnet);
        self
    }
}
