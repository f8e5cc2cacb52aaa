use std::net::IpAddr;
use std::path::PathBuf;

use relayd_common::limits::client::RELAYS;
use relayd_dial::{Dialer, HttpProxy, Pin, Trust};
use tokio::sync::mpsc;

use crate::derp::FirstLogin;
use crate::paths::Transport;
use crate::{Client, Error, SecretKey};

/// A server, and how to reach and trust it. It has no `Debug`, because a proxy's URL may hold a password.
#[derive(Clone, PartialEq, Eq)]
#[must_use]
pub struct Relay {
    url: String,
    pin: Option<String>,
    ca_file: Option<PathBuf>,
    http_proxy: Option<String>,
    address: Option<IpAddr>,
}

impl Relay {
    /// The server at `https://HOST[:PORT]` or `http://HOST[:PORT]`.
    pub fn new(url: &str) -> Self {
        Self { url: url.to_owned(), pin: None, ca_file: None, http_proxy: None, address: None }
    }

    /// Trusts only the certificate with this `sha256-raw:<hex>`, in place of the system's roots.
    pub fn pin(self, pin: &str) -> Self {
        Self { pin: Some(pin.to_owned()), ..self }
    }

    /// Trusts the certificates in this PEM file, besides the system's roots.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// Reaches the server through `http://[USER:PASSWORD@]HOST[:PORT]`, with CONNECT. UDP does not go through
    /// it. No environment variable sets a proxy.
    pub fn http_proxy(self, url: &str) -> Self {
        Self { http_proxy: Some(url.to_owned()), ..self }
    }

    /// Dials this address while DNS is down, until another has worked.
    pub fn address(self, ip: IpAddr) -> Self {
        Self { address: Some(ip), ..self }
    }

    fn dialer(self) -> Result<Dialer, Error> {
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
        Ok(dialer.through(proxy).known_at(self.address))
    }
}

/// Describes a client and starts it.
#[derive(Clone)]
#[must_use]
pub struct Builder {
    first: Relay,
    others: Vec<Relay>,
    key: SecretKey,
    udp: bool,
    steer: bool,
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
        Builder::new(Relay::new(url), key)
    }
}

impl Builder {
    /// Begins to describe a client of this server.
    pub fn new(relay: Relay, key: SecretKey) -> Self {
        Self { first: relay, others: Vec::new(), key, udp: true, steer: true }
    }

    /// [`Relay::pin`], for the first relay.
    pub fn pin(self, pin: &str) -> Self {
        Self { first: self.first.pin(pin), ..self }
    }

    /// [`Relay::ca_file`], for the first relay.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { first: self.first.ca_file(path), ..self }
    }

    /// [`Relay::http_proxy`], for the first relay.
    pub fn http_proxy(self, url: &str) -> Self {
        Self { first: self.first.http_proxy(url), ..self }
    }

    /// Also stays connected to this relay; up to 8 in all. Each peer is reached through one at which it answers.
    pub fn relay(mut self, relay: Relay) -> Self {
        self.others.push(relay);
        self
    }

    /// Whether to try UDP, which is the default. Without it, and with one relay, the client sends nothing but your payloads to peers.
    pub fn udp(self, udp: bool) -> Self {
        Self { udp, ..self }
    }

    /// Whether a transfer that loss holds back on UDP is moved to DERP while that is faster, which is the default.
    pub fn steer(self, steer: bool) -> Self {
        Self { steer, ..self }
    }

    /// Starts a client on the current tokio runtime, which needs I/O and timers. It connects in the background
    /// and keeps trying, so only a wrong setting is an error.
    pub fn start(self) -> Result<Client, Error> {
        self.launch(None)
    }

    /// Starts a client and waits for its first login. If that fails at every relay, nothing is left running.
    pub async fn connect(self) -> Result<Client, Error> {
        let (report, mut first_logins) = mpsc::channel(RELAYS);
        let client = self.launch(Some(report))?;
        let mut failure = Error::stopped();
        while let Some(login) = first_logins.recv().await {
            let Err(error) = login else { return Ok(client) };
            failure = error;
        }
        Err(failure)
    }

    fn launch(self, first_login: Option<FirstLogin>) -> Result<Client, Error> {
        let dialers =
            [self.first].into_iter().chain(self.others).map(Relay::dialer).collect::<Result<Vec<_>, _>>()?;
        if dialers.len() > RELAYS {
            return Err(Error::invalid(format!("there are {} relays; give at most {RELAYS}", dialers.len())));
        }
        let mut urls = dialers.iter().map(Dialer::url).enumerate();
        if let Some((_, url)) =
            urls.find(|&(place, url)| dialers[..place].iter().any(|other| other.url() == url))
        {
            return Err(Error::invalid(format!("{url} is given twice; give each relay once")));
        }
        if tokio::runtime::Handle::try_current().is_err() {
            return Err(Error::invalid("a client must be started inside a tokio runtime"));
        }
        let transport = match (self.udp, self.steer) {
            (false, _) => Transport::Derp,
            (true, false) => Transport::Udp,
            (true, true) => Transport::Steered,
        };
        Ok(Client::spawn(dialers, self.key.0, transport, first_login))
    }
}
