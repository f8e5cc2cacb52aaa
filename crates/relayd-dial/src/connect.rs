use std::sync::Arc;

use relayd_common::limits::dial::READ_BYTES;
use relayd_wire::derp::ClientInfo;
use relayd_wire::key::SecretKey;
use rustls::pki_types::ServerName;
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either;

use crate::{Error, HttpProxy, ServerUrl, Step, Trust, Welcome, connect_tcp, explain_tls, login, upgrade};

/// Plain TCP, or TLS. Without the buffer rustls would make a system call for every 4 KiB.
pub type Transport = Either<TcpStream, Box<TlsStream<BufReader<TcpStream>>>>;

/// A server, and which certificate it must show. Cheap to clone.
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
