use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use relayd_wire::derp::ClientInfo;
use relayd_wire::key::SecretKey;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;
use x509_parser::parse_x509_certificate;

use crate::frames::READ_BYTES;
use crate::head::{Fault, exchange};
use crate::proxy_variables::https_proxy_for;
use crate::tcp::KnownAddress;
use crate::{Error, HttpProxy, Pin, ServerUrl, Step, Trust, Welcome, explain_tls, login, websocket};

/// Plain TCP, or TLS. Without the buffer rustls would make a system call for every 4 KiB.
pub type Transport = Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>;

/// A [`Transport`], or a WebSocket over one.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// A server, and which certificate it must show. Cheap to clone.
#[derive(Clone)]
pub struct Dialer {
    url: ServerUrl,
    tls: Option<TlsConnector>,
    proxy: Option<HttpProxy>,
    /// Of the proxy, if there is one.
    known: KnownAddress,
}

impl Dialer {
    /// A pin for an `http://` URL is an error, because nothing would check it.
    pub fn new(url: ServerUrl, trust: &Trust) -> Result<Self, Error> {
        if !url.tls && matches!(trust, Trust::Pin(_)) {
            let fix = "Use https://, or leave the pin out.";
            return Err(Step::Trust.failed("an http:// server shows no certificate to pin", fix));
        }
        let config = url.tls.then(|| trust.client_config()).transpose()?;
        Ok(Self {
            url,
            tls: config.map(|config| Arc::new(config).into()),
            proxy: None,
            known: KnownAddress::default(),
        })
    }

    /// Has [`Self::dial`] go through a proxy, if one is given.
    pub fn through(self, proxy: Option<HttpProxy>) -> Self {
        Self { proxy, ..self }
    }

    /// The same, by the proxy variables.
    pub fn through_environment(self) -> Self {
        let proxy = https_proxy_for(&self.url.host, self.url.port).map(|text| text.parse()).transpose();
        self.through(
            proxy
                .inspect_err(|error| tracing::warn!("HTTPS_PROXY is not used for DERP: {error}"))
                .unwrap_or(None),
        )
    }

    /// The address of its proxy.
    pub fn proxy(&self) -> Option<&ServerUrl> {
        self.proxy.as_ref().map(|proxy| &proxy.address)
    }

    /// Gives the server's address, for a first dial without DNS. A proxy looks the name up itself.
    pub fn known_at(self, ip: Option<IpAddr>) -> Self {
        if let Some(ip) = ip.filter(|_| self.proxy.is_none()) {
            self.known.set((ip, self.url.port).into());
        }
        self
    }

    pub fn url(&self) -> &ServerUrl {
        &self.url
    }

    /// Connects, upgrades and logs in as an ordinary client.
    pub async fn dial(&self, key: &SecretKey) -> Result<(Transport, Welcome), Error> {
        let mut stream = self.secure(self.connect().await?).await?;
        let early = upgrade(&mut stream, &self.url).await?;
        let welcome = login(&mut stream, early, key, &ClientInfo::current()).await?;
        Ok((stream, welcome))
    }

    /// The same, but if the upgrade is refused it tries a WebSocket, which is all that some fronts pass. `tune` is given
    /// each TCP connection.
    pub async fn dial_any_way(
        &self,
        key: &SecretKey,
        tune: fn(&TcpStream),
    ) -> Result<(Box<dyn Stream>, Welcome), Error> {
        let open = async || self.secure(self.connect().await.inspect(tune)?).await;
        let mut first = open().await?;
        let (mut stream, early): (Box<dyn Stream>, _) = match upgrade(&mut first, &self.url).await {
            Ok(early) => (Box::new(first), early),
            Err(refusal) => {
                drop(first);
                (Box::new(websocket::upgrade(open().await?, &self.url).await.ok_or(refusal)?), Vec::new())
            }
        };
        let welcome = login(&mut stream, early, key, &ClientInfo::current()).await?;
        Ok((stream, welcome))
    }

    /// The address that its last connection went to.
    pub fn last_address(&self) -> Option<SocketAddr> {
        self.known.get()
    }

    /// The address that it came from.
    pub fn last_source(&self) -> Option<IpAddr> {
        self.known.source()
    }

    /// Opens TCP to the server, by way of any proxy.
    pub async fn connect(&self) -> Result<TcpStream, Error> {
        match &self.proxy {
            Some(proxy) => proxy.open(&self.url, &self.known).await,
            None => self.known.connect(&self.url.host, self.url.port).await,
        }
    }

    /// Performs the TLS handshake, if the URL asks for one.
    pub async fn secure(&self, stream: TcpStream) -> Result<Transport, Error> {
        let Some(connector) = &self.tls else { return Ok(Either::Left(stream)) };
        let name = ServerName::try_from(self.url.host.clone())
            .map_err(|error| Step::Tls.failed(error, "Give a DNS name or an IP address."))?;
        let handshake = connector.connect(name, BufReader::with_capacity(READ_BYTES, stream));
        let stream =
            Step::Tls.bounded(async { handshake.await.map_err(|error| explain_tls(&error)) }).await?;
        Ok(Either::Right(Box::new(stream)))
    }
}

/// The certificate that a server has shown.
#[derive(Clone, Copy, Debug)]
pub struct Leaf {
    pub pin: Pin,
    pub is_self_signed: bool,
    pub days_left: f64,
    /// From 1 when it is new to 0 when it expires.
    pub life_left: f64,
}

impl Leaf {
    /// `None` without TLS.
    pub fn of(transport: &Transport) -> Option<Self> {
        let Transport::Right(tls) = transport else { return None };
        let der = tls.get_ref().1.peer_certificates()?.first()?;
        let (_, leaf) = parse_x509_certificate(der).ok()?;
        let [start, end] =
            [leaf.validity().not_before, leaf.validity().not_after].map(|at| at.timestamp() as f64);
        let left = end - SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs_f64();
        Some(Self {
            pin: Pin::of(der),
            is_self_signed: leaf.subject().as_raw() == leaf.issuer().as_raw(),
            days_left: left / 86_400.0,
            life_left: left / (end - start).max(1.0),
        })
    }
}

/// Asks for DERP over HTTP/1.1, and returns the bytes that were read beyond the reply. Follows
/// `derphttp.Client.connect`.
pub async fn upgrade<S>(stream: &mut S, url: &ServerUrl) -> Result<Vec<u8>, Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let host = url.authority();
    let request =
        format!("GET /derp HTTP/1.1\r\nHost: {host}\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\r\n");
    Step::Upgrade
        .bounded(async { exchange(stream, &request, |code| code == 101).await.map_err(explain) })
        .await
}

fn explain(fault: Fault) -> Error {
    match fault {
        Fault::ProxyWants(_) => explain(Fault::Status(407)),
        Fault::Status(code) => Step::Upgrade.failed(
            format_args!("the server answered with status {code}"),
            "Check the URL and its scheme, and that any proxy passes the Upgrade and Connection headers on.",
        ),
        Fault::Broken(cause) => {
            Step::Upgrade.failed(cause, "Check that this port serves DERP; if it speaks TLS, use https://.")
        }
    }
}
