use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;

use crate::admission::{Checks, Hook};
use crate::{Applicant, DerpMap, Error, Ktls, Relay, Verdict};

/// How the DERP listener gets its certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tls {
    /// A long-lived certificate that the relay makes for itself and that clients pin.
    #[default]
    SelfSigned,
    /// PEM files, which are read again when they change.
    Files {
        /// The certificate chain, leaf first.
        cert: PathBuf,
        /// The leaf's private key.
        key: PathBuf,
    },
    /// The same, but a missing certificate file is first made, self-signed for the hostname.
    FilesOrSelfSigned {
        /// The certificate chain, leaf first.
        cert: PathBuf,
        /// The leaf's private key, which is also made if both are missing.
        key: PathBuf,
    },
    /// From an ACME authority such as Let's Encrypt, and renewed in time.
    Acme(crate::Acme),
    /// Plain HTTP, for use behind a proxy that ends TLS.
    Off,
}

/// How shards wait for their sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// io_uring where the system permits it, and epoll elsewhere.
    #[default]
    Auto,
    /// io_uring, or fail to start.
    Uring,
    /// epoll.
    Epoll,
}

/// Which CPUs the shards are kept on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PinCpus {
    /// One each if there are as many shards as CPUs that the process may run on, and otherwise none.
    #[default]
    Auto,
    /// None: the kernel moves them as it likes.
    Off,
    /// These in turn, or fail to start. The number of shards defaults to the length of the list.
    List(Vec<usize>),
}

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub hostname: Option<String>,
    pub derp: Option<SocketAddr>,
    pub tls: Tls,
    pub http: Option<SocketAddr>,
    pub key_file: Option<PathBuf>,
    pub stun: Option<SocketAddr>,
    pub peer_relay: Option<SocketAddr>,
    pub advertise: Vec<String>,
    pub admin: Option<SocketAddr>,
    pub admin_token: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub shards: Option<usize>,
    pub io: Io,
    pub ktls: Ktls,
    pub pin_cpus: PinCpus,
    pub tcp_congestion: Option<String>,
    pub site: crate::site::Options,
    pub timeouts: crate::timeouts::Timeouts,
    pub udp_buffer: Option<usize>,
    pub memory_limit: Option<usize>,
    pub limits: crate::Limits,
    pub trusted_proxies: Vec<String>,
    pub proxy_header: Option<crate::ProxyHeader>,
    pub hook: Option<Hook>,
    pub admit_anyone: bool,
    pub allocate_for_anyone: bool,
    pub wireguard: crate::wireguard::WireGuardSettings,
    pub checks: Checks,
    pub mesh_key: Option<String>,
    pub mesh_with: Vec<String>,
    #[cfg(feature = "tailnet")]
    pub tailnets: Vec<crate::Tailnet>,
    pub inherited: Vec<Arc<TcpListener>>,
    /// Set by [`Builder::check`]: files that are missing are made in memory only.
    pub rehearsal: bool,
}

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

    /// The bearer token that the admin listener asks for.
    pub fn admin_token(mut self, token: impl Into<String>) -> Self {
        self.0.admin_token = Some(token.into());
        self
    }

    /// Where keys and certificates are kept. Without it the relay has a new identity at every start.
    pub fn state_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.0.state_dir = Some(directory.into());
        self
    }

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
    pub fn admit_anyone(mut self, admit: bool) -> Self {
        self.0.admit_anyone = admit;
        self
    }

    /// Gives a socket that already listens, such as one from systemd, to the TCP service that is set to its
    /// address. One that no service is set to fails the start.
    pub fn inherit_listener(mut self, listener: TcpListener) -> Self {
        self.0.inherited.push(Arc::new(listener));
        self
    }

    /// Finds the first fault in the settings, or in the files that they name. Opens no port and writes no file,
    /// so [`Self::start`] can still fail on a busy port or on what the kernel refuses.
    pub fn check(&self) -> Result<(), Error> {
        crate::start::Plan::new(&Settings { rehearsal: true, ..self.0.clone() }).map(drop)
    }

    /// The DERP map entry of a relay started with these settings. Opens no port and writes no file.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        DerpMap::from_stored(&self.0)
    }

    /// Binds every listener and starts serving. On an error nothing is left running.
    pub fn start(self) -> Result<Relay, Error> {
        crate::start::start(self.0)
    }
}
