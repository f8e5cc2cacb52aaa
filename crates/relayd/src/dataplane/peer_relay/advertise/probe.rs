//! Asks STUN servers where they see the peer relay's own port.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::udp::STUN_WAIT;
use relayd_wire::stun::{BindingResponse, TransactionId, binding_request};
use socket2::Socket;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::local::{distinct, is_reachable, serves};

/// STUN servers that are remembered for one tailnet.
#[cfg(any(feature = "tailnet", test))]
const STUN_SERVERS_KEPT: usize = 64;
/// STUN servers that one search asks.
const STUN_SERVERS_ASKED: usize = 3;
/// How long a STUN server's name may take to resolve.
const STUN_LOOKUP: Duration = Duration::from_secs(3);
/// Requests to one STUN server in one search.
const STUN_ATTEMPTS: usize = 4;

relayd_common::reasons! {
    /// Why a STUN response on the peer relay's port was dropped.
    pub enum ProbeDrop {
        /// It answers no open request, or comes from another address than was asked.
        Stray = "stray_stun",
    }
}

/// What the prober shares with the shards, any of which may receive a response.
#[derive(Default)]
pub(crate) struct Probes {
    servers: Mutex<BTreeMap<String, Vec<(String, u16)>>>,
    servers_changed: Notify,
    requests: Mutex<Vec<Request>>,
    all_answered: Notify,
}

#[derive(Clone, Copy)]
struct Request {
    id: TransactionId,
    server: SocketAddr,
    answer: Option<SocketAddr>,
}

impl Probes {
    #[cfg(any(feature = "tailnet", test))]
    pub fn set_servers(&self, source: &str, mut servers: Vec<(String, u16)>) {
        servers.truncate(STUN_SERVERS_KEPT);
        if self.servers.lock().insert(source.to_owned(), servers.clone()) != Some(servers) {
            self.servers_changed.notify_one();
        }
    }

    pub async fn servers_changed(&self) {
        self.servers_changed.notified().await;
    }

    #[cold]
    pub fn accept(&self, from: SocketAddr, response: BindingResponse) -> Result<(), ProbeDrop> {
        let mut requests = self.requests.lock();
        let is_answered = |request: &&mut Request| request.id == response.id && request.server == from;
        requests.iter_mut().find(is_answered).ok_or(ProbeDrop::Stray)?.answer = Some(response.mapped);
        if requests.iter().all(|request| request.answer.is_some()) {
            self.all_answered.notify_waiters();
        }
        Ok(())
    }
}

pub(super) struct Prober {
    socket: Socket,
    bound: SocketAddr,
    /// The first server to ask. It moves on when none was of use.
    first: usize,
    seen: Vec<SocketAddr>,
}

impl Prober {
    pub fn new(socket: Socket, bound: SocketAddr) -> Self {
        Self { socket, bound, first: 0, seen: Vec::new() }
    }

    pub fn seen(&self) -> &[SocketAddr] {
        &self.seen
    }

    pub async fn refresh(&mut self, probes: &Probes) {
        let hosts: Vec<_> = probes.servers.lock().values().flatten().cloned().collect();
        if hosts.is_empty() {
            return self.seen.clear();
        }
        let mut servers = Vec::new();
        let asked =
            hosts.iter().cycle().skip(self.first % hosts.len()).take(STUN_SERVERS_ASKED.min(hosts.len()));
        for (host, port) in asked {
            servers.extend(self.resolve(host, *port).await);
        }
        let answers = self.ask(probes, distinct(servers)).await;
        if answers.is_empty() {
            self.first = self.first % hosts.len() + STUN_SERVERS_ASKED;
        }
        // A family that got no answer keeps its last one.
        self.seen.retain(|old| answers.iter().all(|new| new.is_ipv4() != old.is_ipv4()));
        self.seen.extend(answers);
        self.seen.sort_unstable();
    }

    /// One address of each family.
    async fn resolve(&self, host: &str, port: u16) -> Vec<SocketAddr> {
        let Ok(Ok(found)) = timeout(STUN_LOOKUP, tokio::net::lookup_host((host, port))).await else {
            tracing::debug!(host, "cannot resolve a STUN server");
            return Vec::new();
        };
        let mut found: Vec<_> = found.filter(|found| serves(self.bound, found)).collect();
        found.sort_unstable();
        found.dedup_by_key(|found| found.is_ipv4());
        found
    }

    /// The answers that a client could use.
    async fn ask(&self, probes: &Probes, servers: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let request = |server| Request { id: rand::random(), server, answer: None };
        let mut open: Vec<_> = servers.into_iter().map(request).collect();
        probes.requests.lock().clone_from(&open);
        for _ in 0..STUN_ATTEMPTS {
            let all_answered = probes.all_answered.notified();
            let unsent: Vec<_> =
                open.iter().filter(|request| !self.send(request)).map(|request| request.id).collect();
            // No answer comes from a family that has no route.
            probes.requests.lock().retain(|request| !unsent.contains(&request.id));
            if probes.requests.lock().iter().any(|request| request.answer.is_none()) {
                let _ = timeout(STUN_WAIT, all_answered).await;
            }
            let requests = probes.requests.lock().clone();
            let answers = requests.iter().filter_map(|request| request.answer);
            let usable = distinct(answers.filter(|seen| seen.port() != 0 && is_reachable(seen.ip())));
            if !usable.is_empty() {
                return usable;
            }
            open = requests.into_iter().filter(|request| request.answer.is_none()).collect();
        }
        Vec::new()
    }

    fn send(&self, request: &Request) -> bool {
        let to = match request.server {
            SocketAddr::V4(to) if self.bound.is_ipv6() => (to.ip().to_ipv6_mapped(), to.port()).into(),
            to => to,
        };
        let sent = self.socket.send_to(&binding_request(request.id), &to.into());
        sent.inspect_err(
            |error| tracing::debug!(server = %request.server, %error, "cannot ask a STUN server"),
        )
        .is_ok()
    }
}
