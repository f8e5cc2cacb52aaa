//! The builder's methods. Each only stores its argument, which [`crate::config`] checks.

use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use relayd_common::tenant;

use crate::config::{ForwardSetting, Settings, Tenanted};
use crate::{
    Applicant, Home, Io, KernelForwarding, Ktls, Limits, PinCpus, ProxyHeader, Tls, UdpOffload, Verdict,
};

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
    /// connected, send under any key, and close any client. While it is being replaced, give the new one and the old on two lines.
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

    /// Shares usage, quotas, blocks and kicks with the other relays that use this PostgreSQL database:
    /// `postgres://USER@HOST[:PORT]/NAME[?sslmode=…&sslrootcert=FILE]`. No packet and no login waits for it.
    pub fn database(mut self, url: impl Into<String>) -> Self {
        self.0.database = Some(url.into());
        self
    }

    /// The password for [`Self::database`], in place of any in its URL.
    pub fn database_password(mut self, password: impl Into<String>) -> Self {
        self.0.database_password = Some(password.into());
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

// Who may use the relay.

impl Builder {
    /// Decides who may use DERP. With no source of admission, anyone may.
    ///
    /// The hook runs on the relay's own tokio runtime, away from the packet path, once the client has
    /// proved that it holds its key. A client whose hook panics or outlasts the login is not admitted.
    /// It is asked again every few minutes about each key that is in, and a refusal then ends its traffic.
    pub fn admission<F, A>(mut self, hook: F) -> Self
    where
        F: Fn(Applicant) -> A + Send + Sync + 'static,
        A: Future<Output = Verdict> + Send + 'static,
    {
        self.0.hook = Some(Arc::new(move |applicant| Box::pin(hook(applicant))));
        self
    }

    /// Lets anyone use DERP whom no source of admission knows. The peer relay still needs a grant.
    ///
    /// A relay that other hosts can reach needs this or a source of admission, or it does not start.
    pub fn admit_anyone(mut self, admit: bool) -> Self {
        self.0.admit_anyone = admit;
        self
    }

    /// Admits the keys in a file: one on each line, and after it a tenant if it has one. `#` starts a comment.
    ///
    /// Call it again for each further file. `TENANT=PATH` names the tenant of the lines that name none.
    pub fn allow_keys_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.keys_files.push(split_path(path.into()));
        self
    }

    /// Admits the keys that an HTTP or HTTPS URL allows, such as Headscale's `/verify`.
    ///
    /// Call it again for each further URL. `TENANT=URL` names the tenant of the keys that it admits.
    pub fn verify_url(mut self, url: impl Into<String>) -> Self {
        let url = url.into();
        let (tenant, url) = tenant::split(&url);
        self.0.verify_urls.push(Tenanted { tenant: tenant.map(str::to_owned), value: url.into() });
        self
    }

    /// Admits the nodes that the tailscaled at this Unix socket knows.
    ///
    /// Call it again for each further socket. `TENANT=PATH` names the tenant of the keys that it admits.
    pub fn tailscaled_socket(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.tailscaled_sockets.push(split_path(path.into()));
        self
    }

    /// Whether a verify URL that cannot be reached admits everyone. An HTTP error never does. Off by default.
    pub fn fail_open(mut self, fail_open: bool) -> Self {
        self.0.fail_open = fail_open;
        self
    }

    /// Whether every source of admission must agree. By default any one may admit.
    pub fn require_all_checks(mut self, require_all: bool) -> Self {
        self.0.require_all_checks = require_all;
        self
    }

    /// As [`Self::allow_keys_file`], with the tenant as an argument. `path` is taken as it is.
    pub fn tenant_keys_file(mut self, tenant: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.0.keys_files.push(Tenanted { tenant: Some(tenant.into()), value: path.into() });
        self
    }

    /// As [`Self::verify_url`], with the tenant as an argument. `url` is taken as it is.
    pub fn tenant_verify_url(mut self, tenant: impl Into<String>, url: impl Into<String>) -> Self {
        self.0.verify_urls.push(Tenanted { tenant: Some(tenant.into()), value: url.into() });
        self
    }

    /// As [`Self::tailscaled_socket`], with the tenant as an argument. `path` is taken as it is.
    pub fn tenant_tailscaled_socket(mut self, tenant: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.0.tailscaled_sockets.push(Tenanted { tenant: Some(tenant.into()), value: path.into() });
        self
    }

    /// Admits the hosts that the admin API invites to a tunnel, and tells each of the others. Needs a state directory.
    pub fn invitations(mut self, invite: bool) -> Self {
        self.0.invitations = invite;
        self
    }

    /// Lets clients whom no source of admission knows ask for peer-relay endpoints, as `relayd-client` does.
    ///
    /// A key that a tailnet admitted still needs that tailnet's grant, and one that got in only because its
    /// verify URL was unreachable gets no endpoint.
    pub fn allocate_for_anyone(mut self, allocate: bool) -> Self {
        self.0.allocate_for_anyone = allocate;
        self
    }
}

fn split_path(given: PathBuf) -> Tenanted<PathBuf> {
    match given.to_str().map(tenant::split) {
        Some((Some(tenant), path)) => Tenanted { tenant: Some(tenant.into()), value: path.into() },
        _ => Tenanted { tenant: None, value: given },
    }
}

// What the relay's DERP map entry says.

impl Builder {
    /// The region's number. The default is 900.
    pub fn region_id(mut self, id: u32) -> Self {
        self.0.region_id = Some(id);
        self
    }

    /// The region's short name, which `tailscale status` shows.
    pub fn region_code(mut self, code: impl Into<String>) -> Self {
        self.0.region_code = Some(code.into());
        self
    }

    /// Its long name. The default is the short one.
    pub fn region_name(mut self, name: impl Into<String>) -> Self {
        self.0.region_name = Some(name.into());
        self
    }

    /// Adds an address that clients dial without asking DNS, such as the IPv6 one beside an IPv4 hostname.
    pub fn public_ip(mut self, ip: IpAddr) -> Self {
        self.0.public_ips.push(ip);
        self
    }

    /// The port at which clients reach DERP, if a forward or a proxy changes it.
    pub fn public_derp_port(mut self, port: u16) -> Self {
        self.0.public_derp_port = Some(port);
        self
    }

    /// The same for STUN.
    pub fn public_stun_port(mut self, port: u16) -> Self {
        self.0.public_stun_port = Some(port);
        self
    }
}

// The pages of the DERP listener.

impl Builder {
    /// Chooses what the DERP listener serves at `/`.
    pub fn home(mut self, home: Home) -> Self {
        self.0.home = home;
        self
    }

    /// Answers `/derp` with 404 and keeps the other pages, for a server that stays up for bootstrap DNS.
    pub fn retired(mut self, retired: bool) -> Self {
        self.0.retired = retired;
        self
    }

    /// Adds a name whose addresses `/bootstrap-dns` lists, for clients whose own DNS is broken.
    pub fn bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.bootstrap_dns.push(name.into());
        self
    }

    /// Adds a name that `/bootstrap-dns` gives only to those who ask for it. In `NAME/RECORD`, the second
    /// part is a TXT record that holds the percentage of clients who get an answer.
    pub fn unpublished_bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.unpublished_bootstrap_dns.push(name.into());
        self
    }

    /// Answers a path that is unknown as it does `/`, which derper does, and not with 404.
    pub fn home_on_every_path(mut self, everywhere: bool) -> Self {
        self.0.home_on_every_path = everywhere;
        self
    }

    /// Serves metrics under derper's names at `/debug/varz`, to loopback and Tailscale addresses.
    pub fn varz(mut self, serve: bool) -> Self {
        self.0.varz = serve;
        self
    }

    /// Also lets this address, or a range such as `10.0.0.0/8`, read `/debug/varz`.
    pub fn varz_allow(mut self, range: impl Into<String>) -> Self {
        self.0.varz_allow.push(range.into());
        self
    }

    /// Also lets anyone read `/debug/varz?debugkey=KEY` whose key is the text of this file at the time.
    pub fn varz_key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.varz_key_file = Some(path.into());
        self
    }
}

// Threads, memory and sockets.

impl Builder {
    /// The number of threads that move packets. The default is one for each CPU that the process may use.
    pub fn shards(mut self, count: usize) -> Self {
        self.0.shards = Some(count);
        self
    }

    /// Chooses the shards' CPUs.
    pub fn pin_cpus(mut self, cpus: PinCpus) -> Self {
        self.0.pin_cpus = cpus;
        self
    }

    /// The congestion control of DERP connections, by the kernel's name for it. One that the kernel refuses
    /// fails the start. The default is `bbr` where that is permitted, and the system's own elsewhere.
    pub fn tcp_congestion(mut self, name: impl Into<String>) -> Self {
        self.0.tcp_congestion = Some(name.into());
        self
    }

    /// The bytes of buffer that each peer-relay socket asks of the kernel in each direction, from 64 KiB
    /// to 512 MiB. The default is 8 MiB, or less where memory is short.
    pub fn udp_buffer(mut self, bytes: usize) -> Self {
        self.0.udp_buffer = Some(bytes);
        self
    }

    /// The bytes of memory that the relay keeps within, the kernel's socket buffers included: at least 32 MiB. The
    /// default, and the most, is what the machine and the process's cgroup allow.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.0.memory_limit = Some(bytes);
        self
    }

    /// Chooses the I/O driver.
    pub fn io(mut self, io: Io) -> Self {
        self.0.io = io;
        self
    }

    /// Chooses whether the kernel encrypts DERP connections.
    pub fn ktls(mut self, ktls: Ktls) -> Self {
        self.0.ktls = ktls;
        self
    }

    /// Chooses whether the kernel forwards proven UDP flows. Off by default.
    pub fn kernel_forwarding(mut self, forwarding: KernelForwarding) -> Self {
        self.0.kernel_forwarding = forwarding;
        self
    }

    /// Chooses whether trains of UDP datagrams are sent and received as one.
    pub fn udp_offload(mut self, offload: UdpOffload) -> Self {
        self.0.udp_offload = offload;
        self
    }

    /// Chooses when the peer relay bridges UDP to DERP.
    pub fn bridge(mut self, bridging: crate::Bridging) -> Self {
        self.0.bridge = bridging;
        self
    }

    /// The longest that a busy DERP connection waits to let its packets gather: at most a millisecond, which is the
    /// default. Zero turns that off. A light connection never waits.
    pub fn batch_delay(mut self, most: Duration) -> Self {
        self.0.batch_delay = Some(most);
        self
    }

    /// Whether the relay raises the process's open-file limit to the hard limit when it starts. On by default.
    /// Either way it serves as many clients as the limit allows.
    pub fn raise_file_limit(mut self, raise: bool) -> Self {
        self.0.keep_file_limit = !raise;
        self
    }

    /// How long a DERP connection may be idle before the kernel probes it. The default is zero, for never,
    /// since DERP sends a keep-alive of its own every minute.
    pub fn tcp_keepalive(mut self, idle: Duration) -> Self {
        self.0.tcp_keepalive = idle;
        self
    }

    /// How long bytes may go unacknowledged before the kernel closes a DERP connection. The default is
    /// zero, for the system's own limit.
    pub fn tcp_user_timeout(mut self, limit: Duration) -> Self {
        self.0.tcp_user_timeout = limit;
        self
    }

    /// How long a DERP client may accept no bytes before it is closed, to within a second. The default is a
    /// minute, which mesh peers always get, and zero is for ever.
    pub fn tcp_write_timeout(mut self, limit: Duration) -> Self {
        self.0.tcp_write_timeout = Some(limit);
        self
    }
}
