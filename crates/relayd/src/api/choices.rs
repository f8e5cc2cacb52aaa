//! The values of options that take one of a few.

use std::fmt;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;

use crate::NodeKey;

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
    /// From memory. [`Relay::reconfigure`](crate::Relay::reconfigure) replaces it with another of this kind.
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

/// Whether the peer relay passes datagrams on over the receiver's DERP connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Bridging {
    /// Where that is faster, and to a side that has no UDP.
    #[default]
    Auto,
    /// All large ones, wherever the receiver is connected.
    Always,
    /// None.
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

/// How the relay gets and renews a certificate for its hostname from an ACME authority.
///
/// Using it accepts the authority's terms of service. The authority must reach the DERP listener on port
/// 443, or [`Builder::http`](crate::Builder::http) on port 80.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct Acme {
    pub(crate) directory: String,
    pub(crate) directory_ca: Option<PathBuf>,
    pub(crate) email: Option<String>,
    pub(crate) external_account: Option<ExternalAccount>,
    pub(crate) autocert_dir: Option<PathBuf>,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct ExternalAccount {
    pub key_id: String,
    pub hmac_key: String,
}

impl Acme {
    /// Let's Encrypt, with the account and the certificate kept in the state directory.
    pub fn new() -> Self {
        Self {
            directory: "https://acme-v02.api.letsencrypt.org/directory".to_owned(),
            directory_ca: None,
            email: None,
            external_account: None,
            autocert_dir: None,
        }
    }

    /// The `https://` URL of another authority's directory.
    pub fn directory(mut self, url: impl Into<String>) -> Self {
        self.directory = url.into().trim().to_owned();
        self
    }

    /// A PEM file of roots that the directory's server is trusted by, besides the system's.
    pub fn directory_ca(mut self, file: impl Into<PathBuf>) -> Self {
        self.directory_ca = Some(file.into());
        self
    }

    /// The contact address of a new account.
    pub fn email(mut self, address: impl Into<String>) -> Self {
        self.email = Some(address.into().trim().to_owned()).filter(|address| !address.is_empty());
        self
    }

    /// Binds a new account to one that the authority already knows. The HMAC key is in base64 or base64url,
    /// as the authority gave it.
    pub fn external_account(mut self, key_id: impl Into<String>, hmac_key: impl Into<String>) -> Self {
        self.external_account = Some(ExternalAccount { key_id: key_id.into(), hmac_key: hmac_key.into() });
        self
    }

    /// Keeps the account and the certificate here, in the files that derper keeps in its `-certdir`.
    pub fn autocert_dir(mut self, directory: impl Into<PathBuf>) -> Self {
        self.autocert_dir = Some(directory.into());
        self
    }
}

impl Default for Acme {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for ExternalAccount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ExternalAccount").field("key_id", &self.key_id).finish_non_exhaustive()
    }
}

/// A client that asks to use DERP. It has proved that it holds its key.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Applicant {
    /// Its key.
    pub key: NodeKey,
    /// Where it connects from.
    pub address: SocketAddr,
    /// What its program calls itself, which proves nothing. It is known only at a login, and not in a later check.
    pub app_name: Option<String>,
}

/// The answer to an [`Applicant`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Verdict(pub(crate) Result<Option<Arc<str>>, String>);

impl Verdict {
    /// Lets the client in.
    pub fn admit() -> Self {
        Self(Ok(None))
    }

    /// Lets the client in as a member of this tenant.
    pub fn admit_as(tenant: &str) -> Self {
        Self(Ok(Some(tenant.into())))
    }

    /// Keeps the client out. It is told `why`, and a stock client shows that to its user.
    pub fn refuse(why: impl Into<String>) -> Self {
        Self(Err(why.into()))
    }
}

pub(crate) type Hook = Arc<dyn Fn(Applicant) -> Pin<Box<dyn Future<Output = Verdict> + Send>> + Send + Sync>;
