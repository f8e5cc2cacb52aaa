use std::path::PathBuf;

use relayd_dial::{Dialer, HttpProxy, Pin, Trust};
use tokio::sync::oneshot;

use crate::derp::FirstLogin;
use crate::{Client, Error, SecretKey};

/// Describes a client and starts it.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    url: String,
    key: SecretKey,
    pin: Option<String>,
    ca_file: Option<PathBuf>,
    http_proxy: Option<String>,
    udp: bool,
    drop_stale: bool,
}

/// Leaves the secrets out.
impl std::fmt::Debug for Builder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Builder").field("key", &self.key.public_key()).finish_non_exhaustive()
    }
}

impl Client {
    /// Begins to describe a client of the server at `https://HOST[:PORT]` or `http://HOST[:PORT]`.
    pub fn builder(url: &str, key: SecretKey) -> Builder {
        Builder {
            url: url.to_owned(),
            key,
            pin: None,
            ca_file: None,
            http_proxy: None,
            udp: true,
            drop_stale: false,
        }
    }
}

impl Builder {
    /// Trusts only the certificate with this `sha256-raw:<hex>`, in place of the system's roots.
    pub fn pin(mut self, pin: &str) -> Self {
        self.pin = Some(pin.to_owned());
        self
    }

    /// Trusts the certificates in this PEM file, besides the system's roots.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// Reaches the server through `http://[USER:PASSWORD@]HOST[:PORT]`, with CONNECT. UDP does not go through
    /// it. No environment variable sets a proxy.
    pub fn http_proxy(mut self, url: &str) -> Self {
        self.http_proxy = Some(url.to_owned());
        self
    }

    /// Whether to try UDP, which is the default. Without it the client sends nothing but your payloads to peers.
    pub fn udp(mut self, udp: bool) -> Self {
        self.udp = udp;
        self
    }

    /// Whether a DERP connection that cannot keep up drops datagrams, as a router would, in place of making
    /// [`send`](Client::send) wait. Choose it for traffic that has its own congestion control and cannot be paused.
    pub fn drop_stale(mut self, drop_stale: bool) -> Self {
        self.drop_stale = drop_stale;
        self
    }

    /// Starts a client on the current tokio runtime, which needs I/O and timers. It connects in the background
    /// and keeps trying, so only a wrong setting is an error.
    pub fn start(self) -> Result<Client, Error> {
        self.launch(None)
    }

    /// Starts a client and waits for its first login. If that fails, nothing is left running.
    pub async fn connect(self) -> Result<Client, Error> {
        let (report, first_login) = oneshot::channel();
        let client = self.launch(Some(report))?;
        first_login.await.map_err(|_| Error::stopped())?.map(|()| client)
    }

    fn launch(self, first_login: Option<FirstLogin>) -> Result<Client, Error> {
        let trust = match (self.pin, self.ca_file) {
            (Some(_), Some(_)) => {
                return Err(Error::invalid("a pin leaves no use for a CA file; give only one"));
            }
            (Some(pin), None) => Trust::Pin(pin.parse::<Pin>().map_err(Error::invalid)?),
            (None, ca_file) => Trust::Roots { ca_file },
        };
        let dialer = self.url.parse().and_then(|url| Dialer::new(url, &trust)).map_err(Error::invalid)?;
        let proxy =
            self.http_proxy.map(|url| url.parse::<HttpProxy>()).transpose().map_err(Error::invalid)?;
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::invalid("a client must be started inside a tokio runtime"));
        }
        Ok(Client::spawn(dialer.through(proxy), self.key.0, self.udp, self.drop_stale, first_login))
    }
}
