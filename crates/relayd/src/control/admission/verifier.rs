//! The services that are asked about a key over HTTP: a verify URL, and a tailscaled.

use std::fmt;
use std::net::IpAddr;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hashlink::LruCache;
use hyper::http::uri::PathAndQuery;
use hyper::{Response, StatusCode, Uri};
use parking_lot::Mutex;
use relayd_common::limits::admission::{CHECK, RUNNING_CHECKS};
use relayd_dial::http_client::header::AUTHORIZATION;
use relayd_dial::http_client::{HttpClient, HttpError, Method, Options, Proxies, Via, trust_for};
use relayd_dial::{ServerUrl, basic_authorization};
use relayd_runtime::Clock;
use rustls::ClientConfig;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::answers::{Answer, Answers, Fault, Occasion, Question, Step};
use crate::{Machine, NodeKey};

/// A verifier's reply. tailscaled describes a whole node.
const REPLY_BYTES: usize = 1 << 20;
/// How long an unused connection to a verify URL may still be used. Later a NAT may have forgotten it.
const IDLE_CONNECTION: Duration = Duration::from_secs(30);
/// Keys whose names are kept for each tailscaled.
const NAMED_KEYS: usize = 16_384;

type Names = Mutex<LruCache<NodeKey, Machine>>;

pub(super) enum Service {
    Url(VerifyUrl),
    Tailscaled(Tailscaled),
}

impl Service {
    async fn allows(&self, question: Question, names: &Names) -> Result<bool, Fault> {
        let reply = match self {
            Self::Url(url) => timeout(CHECK, url.allows(question)).await,
            Self::Tailscaled(socket) => {
                let known = timeout(CHECK, socket.knows(question.key)).await;
                known.map(|known| known.map(|node| remember(names, question.key, node)))
            }
        };
        reply.unwrap_or_else(|_| Err(Fault::Transport(format!("no answer in {CHECK:?}"))))
    }
}

/// Keeps what a tailscaled calls a node, and says whether it knows the node.
fn remember(names: &Names, key: NodeKey, node: Option<Option<Machine>>) -> bool {
    let mut names = names.lock();
    match node.clone().flatten() {
        Some(machine) => names.insert(key, machine),
        None => names.remove(&key),
    };
    node.is_some()
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => url.fmt(f),
            Self::Tailscaled(socket) => socket.fmt(f),
        }
    }
}

pub(super) struct Verifier {
    pub service: Service,
    answers: Arc<Mutex<Answers<oneshot::Sender<Answer>>>>,
    names: Arc<Names>,
    /// The last that it was asked.
    last: Arc<Mutex<Option<Question>>>,
    edition: u32,
}

impl Verifier {
    pub fn new(service: Service) -> Self {
        Self {
            service,
            answers: Arc::new(Mutex::new(Answers::new())),
            names: Arc::new(Mutex::new(LruCache::new(NAMED_KEYS))),
            last: Arc::default(),
            edition: 0,
        }
    }

    pub fn inherit(&mut self, before: &Self) {
        self.answers = before.answers.clone();
        self.names = before.names.clone();
        self.last = before.last.clone();
        self.edition = self.answers.lock().next_edition();
    }

    pub fn machine(&self, key: &NodeKey) -> Option<Machine> {
        self.names.lock().get(key).cloned()
    }

    pub fn is_down(&self) -> bool {
        self.answers.lock().is_down()
    }

    pub async fn ask(self: Arc<Self>, key: NodeKey, ip: IpAddr, occasion: Occasion, clock: Clock) -> Answer {
        let question = Question { key, ip, edition: self.edition };
        let (waiter, answer) = oneshot::channel();
        let step = self.answers.lock().ask(question, occasion, waiter, clock.now());
        match step {
            Step::Done(answer) => return answer,
            // A task of its own, because others may wait for the answer after this client has left.
            Step::Start => drop(tokio::spawn(self.work(question, clock))),
            Step::Wait => {}
        }
        answer.await.unwrap_or(Answer::Unavailable)
    }

    /// Otherwise it would count as down until the next stranger comes.
    pub async fn retry_if_down(self: Arc<Self>, clock: Clock) {
        let last = self.last.lock().filter(|_| self.is_down());
        if let Some(Question { key, ip, .. }) = last {
            self.ask(key, ip, Occasion::Recheck, clock).await;
        }
    }

    async fn work(self: Arc<Self>, first: Question, clock: Clock) {
        let mut next = Some(first);
        while let Some(question) = next {
            let reply = self.service.allows(question, &self.names).await;
            *self.last.lock() = Some(question);
            let was_down = {
                let mut answers = self.answers.lock();
                let was_down = answers.is_down();
                next = answers.finish(question, reply.clone(), clock.now(), |waiter, answer| {
                    let _ = waiter.send(answer);
                });
                was_down
            };
            match reply {
                Err(Fault::Transport(cause) | Fault::Reply(cause)) if !was_down => {
                    tracing::warn!(
                        ?cause,
                        "{} is down; keys that it allowed lately still get in",
                        self.service
                    );
                }
                Err(Fault::Shortage(cause)) => {
                    tracing::warn!(
                        ?cause,
                        "this host lacks the descriptors, memory or ports to ask {}",
                        self.service
                    );
                }
                Ok(_) if was_down => tracing::info!("{} answers again", self.service),
                _ => {}
            }
        }
    }
}

// derper's admission protocol, which Headscale serves at `/verify`.

pub(super) struct VerifyUrl {
    /// The only part that may be logged: a path or a query can hold a token.
    server: ServerUrl,
    target: String,
    authorization: Option<String>,
    client: Box<HttpClient>,
}

impl VerifyUrl {
    /// An error holds no part of the URL.
    pub fn new(url: &str) -> Result<Self, String> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or("write https://HOST/PATH or http://HOST/PATH")?;
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // Such a password would have its start taken for the host, which is logged.
        if target.contains('@') {
            return Err("write /, ? and # in a password as %2F, %3F and %23, and @ in a path as %40".into());
        }
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let server: ServerUrl = format!("{scheme}://{host}").parse().map_err(|error| format!("{error}"))?;
        let whole: Uri = format!("http://host{target}").parse().map_err(|_| "percent-encode its path")?;
        let target = whole.path_and_query().map_or("", PathAndQuery::as_str);
        let tls = trust_for(server.tls, None).map_err(|error| error.to_string())?;
        let via = Via::Web { proxies: Proxies::from_environment().into(), https_only: false };
        Ok(Self {
            server,
            target: if target.starts_with('/') { target.into() } else { format!("/{target}") },
            authorization: user.map(basic_authorization).transpose()?,
            client: client(via, tls).map_err(|error| error.to_string())?.into(),
        })
    }

    /// Follows `derpserver.Server.verifyClient`.
    pub async fn allows(&self, question: Question) -> Result<bool, Fault> {
        let body = json!({ "NodePublic": question.key, "Source": question.ip });
        let mut request =
            self.client.request(Method::POST, format!("{}{}", self.server, self.target)).json(&body);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let reply = self.client.fetch(request).await?;
        // As Go reads it: the name in any case, and a missing field is a no.
        match json_object(&reply)?.iter().find(|(name, _)| name.eq_ignore_ascii_case("allow")) {
            Some((_, Value::Bool(allow))) => Ok(*allow),
            Some((_, Value::Null)) | None => Ok(false),
            Some(_) => Err(Fault::Reply("Allow in its reply is neither true nor false".into())),
        }
    }
}

impl fmt::Display for VerifyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the verify URL at {}", self.server)
    }
}

// Asks a tailscaled, through its LocalAPI, whether it knows a node.

/// A node that it knows, which may still have no name.
type Known = Option<Option<Machine>>;

pub(super) struct Tailscaled(PathBuf);

impl Tailscaled {
    /// The socket need not exist yet.
    pub fn new(path: &Path) -> Result<Self, String> {
        if path.as_os_str().is_empty() || SocketAddr::from_pathname(path).is_err() {
            return Err(format!(
                "tailscaled-socket {path:?} is no socket's path: give one of 1 to 107 bytes"
            ));
        }
        Ok(Self(path.into()))
    }

    /// Dials anew each time, because a tailscaled that restarts makes a new socket.
    pub async fn knows(&self, key: NodeKey) -> Result<Known, Fault> {
        let client = client(Via::Unix(self.0.clone()), None)?;
        if let Some(node) = whois(&client, key).await? {
            return Ok(Some(node));
        }
        // Until it has a netmap it knows nobody, which must not read as everyone revoked.
        let status = json_object(&get(&client, "status?peers=false").await?)?;
        match status.get("BackendState").and_then(Value::as_str).unwrap_or_default() {
            // The netmap may have come just now.
            "Running" => whois(&client, key).await,
            state => Err(Fault::Reply(format!("its state is {state:.32}, not Running"))),
        }
    }
}

impl fmt::Display for Tailscaled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the tailscaled at {}", self.0.display())
    }
}

/// Follows `local.Client.WhoIsNodeKey`.
async fn whois(client: &HttpClient, key: NodeKey) -> Result<Known, Fault> {
    let reply = get(client, &format!("whois?addr={key}")).await?;
    if reply.status() == StatusCode::NOT_FOUND {
        return Ok(None);
    }
    let reply = Value::Object(json_object(&reply)?);
    let node =
        reply.get("Node").ok_or_else(|| Fault::Reply("its reply names no node; check the path".into()))?;
    let tags: Vec<_> =
        node["Tags"].as_array().into_iter().flatten().filter_map(Value::as_str).map(String::from).collect();
    let user = reply["UserProfile"]["LoginName"].as_str();
    // The computed name has the domain only for a node of another tailnet.
    Ok(Some(match node["ComputedName"].as_str().filter(|name| !name.is_empty()) {
        Some(name) => Machine::of_node(name, Some(""), user, &tags),
        None => Machine::of_node(node["Name"].as_str().unwrap_or_default(), None, user, &tags),
    }))
}

async fn get(client: &HttpClient, call: &str) -> Result<Response<Bytes>, Fault> {
    let url = format!("http://local-tailscaled.sock/localapi/v0/{call}");
    Ok(client.fetch(client.request(Method::GET, url)).await?)
}

// What the two kinds of verifier share: the HTTP client's settings, and how to read its results.

pub(super) fn client(via: Via, tls: Option<ClientConfig>) -> Result<HttpClient, HttpError> {
    let pool = Some((RUNNING_CHECKS, IDLE_CONNECTION));
    HttpClient::new(Options { via, tls, timeout: CHECK, reply_bytes: REPLY_BYTES, pool })
}

impl From<HttpError> for Fault {
    fn from(error: HttpError) -> Self {
        match error {
            HttpError::Shortage(cause) => Self::Shortage(cause),
            HttpError::Unreachable(cause) => Self::Transport(cause),
            HttpError::Untrusted(_) => {
                Self::Transport(format!("{error}. Give its CA's file as SSL_CERT_FILE."))
            }
            HttpError::Body(_) => Self::Reply(error.to_string()),
        }
    }
}

/// The object in a reply with status 200. A fault quotes none of the body, which may echo the request.
pub(super) fn json_object(reply: &Response<Bytes>) -> Result<serde_json::Map<String, Value>, Fault> {
    let status = reply.status();
    if status != StatusCode::OK {
        return Err(Fault::Reply(format!("status {status}")));
    }
    serde_json::from_str(&relayd_common::text::decode_lossy(reply.body()))
        .map_err(|_| Fault::Reply("its reply is not a JSON object; check the path".into()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn takes_a_url_apart() {
        let url = VerifyUrl::new(" HTTP://Aladdin:open%20sesame@[::1]:8080/verify?token=a#part\n").unwrap();
        assert_eq!(url.to_string(), "the verify URL at http://[::1]:8080");
        assert_eq!(url.target, "/verify?token=a");
        // The example of RFC 7617.
        assert_eq!(url.authorization.unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
        assert_eq!(VerifyUrl::new("http://localhost").unwrap().target, "/");
        assert_eq!(VerifyUrl::new("http://localhost?a").unwrap().target, "/?a");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_password_is_shown(url in r"(http://|ftp://|)(me:|)sesame[1/?#@%: é]{0,3}@localhost[:/1 ]{0,3}") {
            let shown = VerifyUrl::new(&url).map_or_else(|error| error, |url| url.to_string());
            prop_assert!(!shown.contains("sesame"), "{}", shown);
        }
    }
}
