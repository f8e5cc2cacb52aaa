//! The values of options that take one of a few.

use std::path::PathBuf;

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
    /// From memory. [`Relay::reload`](crate::Relay::reload) replaces it with another of this kind.
    Pem(Pem),
    /// From an ACME authority such as Let's Encrypt, and renewed in time.
    Acme(crate::Acme),
    /// Plain HTTP, for use behind a proxy that ends TLS.
    Off,
}

/// A certificate chain and its private key, for [`Tls::Pem`].
#[derive(Clone, PartialEq, Eq)]
pub struct Pem {
    pub(crate) chain: String,
    pub(crate) key: String,
}

impl Pem {
    /// Takes the chain, leaf first, and the leaf's unencrypted key. They are checked when the relay starts.
    pub fn new(chain: impl Into<String>, key: impl Into<String>) -> Self {
        Self { chain: chain.into(), key: key.into() }
    }
}

/// Leaves the key out.
impl std::fmt::Debug for Pem {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Pem").finish_non_exhaustive()
    }
}

/// How shards wait for their sockets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Io {
    /// Whichever measures faster, which is epoll.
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

/// Whether the kernel encrypts DERP connections once they have logged in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ktls {
    /// Only those that a network card will encrypt.
    #[default]
    Auto,
    /// All whose cipher the kernel has. Fail to start if it has no TLS.
    On,
    /// None.
    Off,
}

/// Whether an eBPF program forwards the UDP flows that the relay has proven. That needs `CAP_BPF` and
/// `CAP_NET_ADMIN`. It sends only what the host's own stack has sent within the last second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum KernelForwarding {
    /// Where the system permits it.
    Auto,
    /// Yes, or fail to start.
    On,
    /// No.
    #[default]
    Off,
}

/// Whether trains of UDP datagrams are sent and received as one (GSO and GRO). A tailnet's node attributes can
/// restrict that further.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum UdpOffload {
    /// Yes, apart from the trains that this version of Linux is known to mangle.
    #[default]
    Auto,
    /// Yes, as on a kernel that has the fix under an older version number.
    On,
    /// No, for a host whose kernel or network card mangles them.
    Off,
}

/// What the DERP listener serves at `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Home {
    /// A short page that says what this server is.
    #[default]
    Page,
    /// An empty page.
    Blank,
    /// A redirect to this `http://` or `https://` URL.
    Redirect(String),
}

/// How a trusted proxy names the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ProxyHeader {
    /// The PROXY protocol, version 1 or 2. A trusted proxy must begin every connection with it.
    ProxyProtocol,
    /// The HTTP header `X-Forwarded-For`.
    XForwardedFor,
    /// The HTTP header `X-Real-IP`.
    XRealIp,
    /// The HTTP header `Forwarded`, of RFC 7239.
    Forwarded,
}
