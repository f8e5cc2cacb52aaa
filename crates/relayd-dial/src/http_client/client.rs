use std::cell::RefCell;
use std::io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, TRANSFER_ENCODING};
use relayd_common::limits::dial::STEP;
use relayd_common::shortage;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::redirect::Policy;
use reqwest::{Client, IntoUrl, Method, Proxy, Request, RequestBuilder, Response, Url};
use rustls::{ClientConfig, RootCertStore};

use super::error::{HttpError, io_errors, root_cause};
use super::proxies::{Proxies, host_and_port};
use crate::tcp::{connect_tcp, resolve};
use crate::trust::{Rule, tls_config};
use crate::{Error, Trust};

/// Requests in one chain of redirects, the first included. Go has the same bound.
const REDIRECT_CHAIN: usize = 10;

tokio::task_local! {
    /// Where redirects have led the current request. reqwest's errors name only its first URL.
    static CURRENT_URL: RefCell<Url>;
}

#[derive(Clone)]
pub enum Via {
    /// No proxy and no redirect.
    Direct,
    /// The same, with this address for every name.
    At(std::net::SocketAddr),
    /// Every request goes to this Unix socket.
    #[cfg(unix)]
    Unix(std::path::PathBuf),
    /// Through these proxies, with no redirect.
    Proxy(Box<Proxies>),
    /// Through these proxies, following redirects, like Go's `http.DefaultClient`.
    Web { proxies: Box<Proxies>, https_only: bool },
}

pub struct Options {
    pub via: Via,
    /// Without it, no certificate is trusted.
    pub tls: Option<ClientConfig>,
    /// From the name lookup to the end of the reply.
    pub timeout: Duration,
    pub reply_bytes: usize,
    /// How many idle connections to a host are kept, and for how long.
    pub pool: Option<(usize, Duration)>,
}

/// The system's roots and those in `ca_file`. They are optional unless `is_https`, so that plain HTTP works on a host
/// that has none.
pub fn trust_for(is_https: bool, ca_file: Option<&Path>) -> Result<Option<ClientConfig>, Error> {
    let trust = Trust::Roots { ca_file: ca_file.map(Path::to_owned) };
    match shortage::watch(|| trust.client_config()) {
        Ok(config) => Ok(Some(config)),
        Err((error, is_shortage)) if is_https || is_shortage => Err(error),
        Err(_) => Ok(None),
    }
}

pub struct HttpClient {
    /// Opens a connection for each request.
    unpooled: Client,
    pooled: Option<Client>,
    options: Options,
}

impl HttpClient {
    pub fn new(options: Options) -> Result<Self, HttpError> {
        let pooled =
            options.pool.map(|(connections, idle)| build(&options, connections, idle)).transpose()?;
        Ok(Self { unpooled: build(&options, 0, Duration::ZERO)?, pooled, options })
    }

    /// Pass the result to [`Self::fetch`] or [`Self::send`].
    pub fn request(&self, method: Method, url: impl IntoUrl) -> RequestBuilder {
        self.unpooled.request(method, url)
    }

    /// The whole reply, whatever its status.
    pub async fn fetch(&self, request: RequestBuilder) -> Result<http::Response<Bytes>, HttpError> {
        self.bounded(async { self.read(self.send(request).await?).await }).await
    }

    /// The head of the reply, for a caller that upgrades the connection or needs no body.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, HttpError> {
        let request = request.build().map_err(|error| HttpError::of(&error))?;
        let url = RefCell::new(request.url().clone());
        let exchange = async {
            match self.execute(request).await {
                Ok(reply) => Ok(reply),
                Err(error) => Err(self.classify(error, CURRENT_URL.with(|url| url.borrow().clone())).await),
            }
        };
        self.bounded(CURRENT_URL.scope(url, exchange)).await
    }

    /// Reads the body of what [`Self::send`] returned.
    pub async fn read(&self, mut reply: Response) -> Result<http::Response<Bytes>, HttpError> {
        let limit = self.options.reply_bytes;
        let ends_at_close =
            [CONTENT_LENGTH, TRANSFER_ENCODING].iter().all(|name| !reply.headers().contains_key(name));
        let mut body = Vec::new();
        let chunks = async {
            loop {
                match reply.chunk().await {
                    Ok(Some(chunk)) if body.len() + chunk.len() > limit => {
                        return Err(HttpError::Body(format!("it is over {limit} bytes")));
                    }
                    Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                    Ok(None) => return Ok(()),
                    // Many servers close without TLS's close_notify. Go accepts that, in `tls.Conn.readRecordOrCCS`.
                    Err(error) if ends_at_close && io_errors(&error).any(|io| io.kind() == UnexpectedEof) => {
                        return Ok(());
                    }
                    Err(error) => return Err(HttpError::Body(root_cause(&error))),
                }
            }
        };
        self.bounded(chunks).await?;
        Ok(http::Response::<reqwest::Body>::from(reply).map(|_| body.into()))
    }

    async fn execute(&self, request: Request) -> reqwest::Result<Response> {
        if let Some(pooled) = &self.pooled
            && let Some(copy) = request.try_clone()
        {
            match pooled.execute(copy).await {
                // The server may have just closed an idle connection, which is no outage.
                Err(error) if error.is_request() && !error.is_connect() => {
                    CURRENT_URL.with(|url| url.replace(request.url().clone()));
                }
                outcome => return outcome,
            }
        }
        self.unpooled.execute(request).await
    }

    /// reqwest reports the error of only one of a name's addresses, which can hide a lack of ports at another. So
    /// a failed TCP connection counts as an outage only if [`connect_tcp`] confirms it.
    async fn classify(&self, error: reqwest::Error, url: Url) -> HttpError {
        let failure = HttpError::of(&error);
        let never_connected = error.is_connect()
            && io_errors(&error).any(|io| {
                io.raw_os_error().is_some()
                    && !matches!(io.kind(), ConnectionReset | ConnectionAborted | BrokenPipe)
            });
        if !never_connected || !matches!(failure, HttpError::Unreachable(_)) {
            return failure;
        }
        let next_hop = match &self.options.via {
            Via::Direct => url,
            Via::At(_) => return failure,
            #[cfg(unix)]
            Via::Unix(_) => return failure,
            Via::Proxy(proxies) | Via::Web { proxies, .. } => proxies.for_url(&url).unwrap_or(url),
        };
        let Some((host, port)) = host_and_port(&next_hop) else { return failure };
        match connect_tcp(host, port).await {
            Ok(_) => HttpError::Shortage(format!("{failure}, but the server accepts connections")),
            Err(error) => HttpError::of(&error),
        }
    }

    async fn bounded<T>(&self, work: impl Future<Output = Result<T, HttpError>>) -> Result<T, HttpError> {
        let limit = self.options.timeout;
        let late = |_| HttpError::Unreachable(format!("no answer in {limit:?}"));
        tokio::time::timeout(limit, work).await.map_err(late)?
    }
}

fn build(options: &Options, idle_connections: usize, idle_time: Duration) -> Result<Client, HttpError> {
    let no_roots = || tls_config(Rule::Roots { store: RootCertStore::empty(), pins: Vec::new() });
    let tls = options.tls.clone().map_or_else(no_roots, Ok).map_err(|error| HttpError::of(&error))?;
    let builder = Client::builder()
        .tls_backend_preconfigured(tls)
        .dns_resolver(Resolver(None))
        .user_agent(concat!("relayd/", env!("CARGO_PKG_VERSION")))
        // It would show a token in the URL to the target of a redirect.
        .referer(false)
        // reqwest divides this among a name's addresses, so a silent one does not use up the whole timeout.
        .connect_timeout(options.timeout.min(STEP))
        .pool_max_idle_per_host(idle_connections)
        .pool_idle_timeout(idle_time)
        .redirect(Policy::none())
        .no_proxy();
    let builder = match options.via.clone() {
        Via::Direct => builder,
        Via::At(address) => builder.dns_resolver(Resolver(Some(address))),
        #[cfg(unix)]
        Via::Unix(path) => builder.unix_socket(path),
        Via::Proxy(proxies) => builder.proxy(Proxy::custom(move |url| proxies.for_url(url))),
        Via::Web { proxies, https_only } => builder
            .https_only(https_only)
            .proxy(Proxy::custom(move |url| proxies.for_url(url)))
            .redirect(Policy::custom(|attempt| {
                let _ = CURRENT_URL.try_with(|url| url.replace(attempt.url().clone()));
                Policy::limited(REDIRECT_CHAIN - 1).redirect(attempt)
            })),
    };
    builder.build().map_err(|error| HttpError::of(&error))
}

/// One address, or else the system's resolver, with errors that tell a lack of descriptors from an unknown name.
struct Resolver(Option<std::net::SocketAddr>);

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let fixed = self.0;
        Box::pin(async move {
            let addresses =
                if let Some(address) = fixed { vec![address] } else { resolve(name.as_str(), 0).await? };
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}
