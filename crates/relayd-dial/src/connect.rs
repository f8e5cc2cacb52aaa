use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;

use relayd_common::limits::dial::{ADDRESS_ATTEMPT, READ_BYTES, STEP};
use relayd_common::shortage::{self, is_shortage};
use relayd_wire::derp::ClientInfo;
use relayd_wire::key::SecretKey;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::{Error, HttpProxy, ServerUrl, Step, Trust, Welcome, login, upgrade};

/// Plain TCP, or TLS. Without the buffer rustls would make a system call for every 4 KiB.
pub type Transport = Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>;

/// A server and what it must prove. Cheap to clone.
#[derive(Clone)]
pub struct Dialer {
    url: ServerUrl,
    tls: Option<TlsConnector>,
    proxy: Option<HttpProxy>,
}

impl Dialer {
    /// A pin for an `http://` URL is an error, because nothing would check it.
    pub fn new(url: ServerUrl, trust: &Trust) -> Result<Self, Error> {
        if !url.tls && matches!(trust, Trust::Pin(_)) {
            let fix = "Use https://, or leave the pin out.";
            return Err(Step::Trust.failed("an http:// server shows no certificate to pin", fix));
        }
        let config = url.tls.then(|| trust.client_config()).transpose()?;
        Ok(Self { url, tls: config.map(|config| Arc::new(config).into()), proxy: None })
    }

    /// Has [`Self::dial`] go through a proxy, if one is given.
    pub fn through(self, proxy: Option<HttpProxy>) -> Self {
        Self { proxy, ..self }
    }

    /// Connects, upgrades and logs in as an ordinary client.
    pub async fn dial(&self, key: &SecretKey) -> Result<(Transport, Welcome), Error> {
        let stream = match &self.proxy {
            Some(proxy) => proxy.open(&self.url).await?,
            None => connect_tcp(&self.url.host, self.url.port).await?,
        };
        let mut stream = self.secure(stream).await?;
        let early = upgrade(&mut stream, &self.url).await?;
        let welcome = login(&mut stream, early, key, &ClientInfo::current()).await?;
        Ok((stream, welcome))
    }

    /// Takes the TLS handshake, if the URL asks for one.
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

/// Looks the host up and tries its addresses in turn.
pub async fn connect_tcp(host: &str, port: u16) -> Result<TcpStream, Error> {
    let unresolved = |cause: &dyn std::fmt::Display| {
        Step::Resolve.failed(format_args!("{host:?}: {cause}"), "Check the name and its DNS records.")
    };
    let lookup = async {
        if let Ok(ip) = host.parse() {
            return Ok(vec![SocketAddr::new(ip, port)]);
        }
        let target = (host.to_owned(), port);
        match spawn_blocking(move || shortage::watch(|| target.to_socket_addrs())).await {
            Ok(Ok(addresses)) => Ok(addresses.collect()),
            Ok(Err((error, false))) => Err(unresolved(&error)),
            Ok(Err((error, true))) => Err(Step::Resolve.fell_short(format_args!("{host:?}: {error}"))),
            Err(error) => Err(Step::Resolve.fell_short(error)),
        }
    };
    let addresses = Step::Resolve.bounded(lookup).await?;
    let attempts = async {
        let mut failure = unresolved(&"it has no address");
        for (tried, address) in addresses.iter().enumerate() {
            let patience = if tried + 1 < addresses.len() { ADDRESS_ATTEMPT } else { STEP };
            let attempt = timeout(patience, TcpStream::connect(address)).await.map_err(io::Error::from);
            match attempt.flatten().and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Ok(stream),
                Err(error) if is_shortage(&error) || lacks_local_port(&error, address) => {
                    failure = Step::Connect.fell_short(format_args!("{address}: {error}"));
                }
                // The server may well listen at the address that could not be tried.
                Err(_) if matches!(failure, Error::Shortage { .. }) => {}
                Err(error) => {
                    let fix = "Check that the server runs on this port and that the firewall lets TCP in.";
                    failure = Step::Connect.failed(format_args!("{address}: {error}"), fix);
                }
            }
        }
        Err(failure)
    };
    Step::Connect.bounded(attempts).await
}

/// A host with no address of that family gets the same errno, but then a UDP socket cannot connect either. That sends
/// nothing.
fn lacks_local_port(error: &io::Error, address: &SocketAddr) -> bool {
    let any: IpAddr =
        if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let has_source = || match UdpSocket::bind((any, 0)) {
        Ok(socket) => socket.connect(address).is_ok(),
        Err(error) => is_shortage(&error) || error.kind() == io::ErrorKind::AddrInUse,
    };
    matches!(error.kind(), io::ErrorKind::AddrNotAvailable | io::ErrorKind::AddrInUse) && has_source()
}

pub fn explain_tls(error: &io::Error) -> Error {
    use CertificateError::{
        Expired, ExpiredContext, NotValidForName, NotValidForNameContext, NotValidYet, NotValidYetContext,
    };
    if is_shortage(error) {
        return Step::Tls.fell_short(error);
    }
    let fix = match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(rustls::Error::General(cause)) => {
            return Step::Tls.failed(cause, "Compare the pin with the server's own DERP map entry.");
        }
        Some(rustls::Error::InvalidCertificate(fault)) => match fault {
            Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
                "Renew the certificate, or correct this host's clock."
            }
            NotValidForName | NotValidForNameContext { .. } => "Use a name that the certificate lists.",
            _ => "Give the certificate's pin, or the file of the CA that signed it.",
        },
        _ => "Check that this port speaks TLS; if it does not, use http://.",
    };
    Step::Tls.failed(error, fix)
}
