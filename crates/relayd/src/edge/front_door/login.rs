//! From an upgrade request to a client on a shard, as derper's `Server.accept` does it: the exchange of keys, admission, a
//! seat, and the hand-over. [`Logins::run`] has the steps in order.

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::operator::REFUSAL_LINES;
use relayd_common::{Bucket, Moment, Pool, Reason, Share, network};
use relayd_derp::login::{Login, health, put_greeting};
use relayd_derp::{Close, WebSocket};
use relayd_runtime::{Handover, HandshakeStream};
use relayd_sessions::{AdmittedBy, ConnectionFlags};
use relayd_wire::derp::PROTOCOL_VERSION;
use relayd_wire::key::{NodeKey, SecretKey};
use tokio::io::AsyncWriteExt;
use tokio::time::{Instant, timeout, timeout_at};

use super::proxy::Proxies;
use super::request::{Switch, Upgrade};
use crate::Applicant;
use crate::base::budget::{Party, Priority, Shares};
use crate::base::identity::Identity;
use crate::base::ktls::Offload;
use crate::base::metering::Metering;
use crate::control::Control;
use crate::dataplane::derp::{Arrival, Derp};
use crate::edge::site::{Arrivals, Bootstrap, Pages};

/// How long a refused client is kept connected, so that it does not redial at once.
const REFUSAL_HOLD: Duration = Duration::from_secs(5);
/// Refused clients held at once. Further ones are closed without an explanation.
const REFUSALS_HELD: usize = 1024;
/// Between two log messages about one kind of misconfigured proxy or client.
const ADVICE_PAUSE: Duration = Duration::from_secs(60);

/// What the listeners keep that a reload changes or a report shows.
pub(crate) struct Edge {
    pub proxies: Proxies,
    pub bootstrap: Arc<Bootstrap>,
    pub arrivals: Arc<Arrivals>,
}

/// The front door's options, and the parts of the relay that a login passes through.
pub(crate) struct Handles {
    pub edge: Arc<Edge>,
    /// None if no connection will use kernel TLS.
    pub ktls: Option<Offload>,
    pub shares: Arc<Shares>,
    pub identity: Arc<Identity>,
    pub metering: Arc<Metering>,
    pub derp: Arc<Derp>,
    pub control: Control,
    pub pages: Arc<Pages>,
}

/// A client that has asked for DERP, and what its request has shown.
pub(super) struct Caller {
    pub stream: HandshakeStream,
    pub upgrade: Upgrade,
    pub address: SocketAddr,
    pub flags: ConnectionFlags,
}

const FULL: &str = "this relay is full. Its operator can give it more memory or open files.";

#[derive(Default)]
pub(super) struct Logins {
    /// Refused clients that are being kept connected.
    refusals: Share,
    /// The log lines that refusals may still have, and the key of the last.
    logged: Mutex<(Bucket, Option<NodeKey>)>,
}

impl Logins {
    pub async fn run(
        &self,
        handles: &Handles,
        advice: &Advice,
        Caller { stream, upgrade, address, flags }: Caller,
        deadline: Instant,
    ) -> Result<(), Close> {
        let (channel, login) =
            within(deadline, exchange_keys(&handles.identity.key, stream, upgrade)).await?;
        let mesh_peer = handles.control.mesh.accepts(login.key, login.info.mesh_key.as_ref());
        let applicant = Applicant { key: login.key, address, app_name: login.info.app_name.clone() };
        let admitting = async { Ok(handles.control.admission.admit(applicant, mesh_peer).await) };
        let ticket = match within(deadline, admitting).await? {
            Ok(ticket) => ticket,
            Err(why) => {
                self.log_refusal(handles, login.key, address, &why);
                self.refuse(handles, channel, &why).await;
                return Err(Close::Refused);
            }
        };
        let account = ticket.account().clone();
        let priority = match mesh_peer {
            true => Priority::MeshPeer,
            false if handles.control.admission.is_stranger(&account) => Priority::Stranger,
            false => Priority::Member,
        };
        // Loopback is a proxy that names no client, and behind it may be anyone.
        let is_unvouched = account.pass().is_some_and(|pass| pass.admitted_by <= AdmittedBy::FailOpen);
        let network =
            (is_unvouched && !address.ip().is_loopback()).then(|| Party::Network(network(&address)));
        let party = network.or_else(|| account.tenant().map(Party::Tenant));
        let seat = match handles.shares.seat(handles.identity.tls.is_some(), priority, party) {
            Ok(seat) => Some(seat),
            Err(reason) => {
                drop(ticket);
                handles.shares.turned_away.add((priority != Priority::Stranger).into());
                advice.give(reason, address, handles.derp.core.clock.now());
                self.refuse(handles, channel, FULL).await;
                return Err(reason);
            }
        };
        let mut welcome = login.welcome(handles.control.allocator.key(), mesh_peer);
        let (handover, websocket) =
            within(deadline, channel.hand_over(handles.ktls.as_ref(), &mut welcome)).await?;
        let flags = ConnectionFlags { mesh_peer, prober: login.info.is_prober, ..flags };
        handles.edge.arrivals.duplicates.add((!account.connections().is_empty()).into());
        let ticket = Some(ticket);
        let arrival =
            Arrival { handover, account, ticket, address, welcome, flags, uplink: None, websocket, seat };
        handles.derp.place(arrival).await
    }

    /// Anyone can be refused, as often as they like, so few refusals are logged, and no key twice in a row.
    fn log_refusal(&self, handles: &Handles, key: NodeKey, address: SocketAddr, why: &str) {
        let machine = handles.control.admission.machine_of(&key).map(tracing::field::display);
        let (lines, last) = &mut *self.logged.lock();
        if *last != Some(key) && lines.take(REFUSAL_LINES, handles.derp.core.clock.now()) {
            *last = Some(key);
            tracing::info!(%key, machine, %address, ?why, "client refused");
        } else {
            tracing::debug!(%key, machine, %address, ?why, "client refused");
        }
    }

    /// Any frame resets a stock client's back-off, so an explanation must come with a wait.
    async fn refuse(&self, handles: &Handles, mut channel: Channel, why: &str) {
        let most = REFUSALS_HELD.min(handles.shares.pending_places() / 2);
        if let Some(_held) = self.refusals.take_leaving(1, self.refusals.limit() - most) {
            let _ = timeout(REFUSAL_HOLD, explain(&mut channel, why)).await;
        }
    }
}

async fn exchange_keys(
    key: &SecretKey,
    stream: HandshakeStream,
    upgrade: Upgrade,
) -> Result<(Channel, Login), Close> {
    let mut greeting = Vec::new();
    put_greeting(&mut greeting, &key.node_key());
    let mut channel = Channel::open(stream, upgrade, &key.node_key(), greeting).await?;
    loop {
        if let Some((login, length)) = Login::read(channel.buffered(), key)? {
            channel.consume(length);
            return Ok((channel, login));
        }
        channel.fill().await?;
    }
}

/// Says why, and then waits for the client to leave.
async fn explain(channel: &mut Channel, why: &str) -> Result<(), Close> {
    channel.send(health(why)).await?;
    loop {
        channel.consume(usize::MAX);
        channel.fill().await?;
    }
}

// Tells the operator about connections that point to a wrong setting, here or in a proxy.

/// When each reason was last logged. Anyone can cause them, so each is logged rarely.
#[derive(Default)]
pub(super) struct Advice(Mutex<BTreeMap<usize, Moment>>);

impl Advice {
    pub fn give(&self, reason: Close, address: SocketAddr, now: Moment) {
        if let Some(text) = text(reason).filter(|_| self.is_due(reason, now)) {
            tracing::warn!(%address, reason = reason.label(), "{text}");
        }
    }

    fn is_due(&self, reason: Close, now: Moment) -> bool {
        let mut logged = self.0.lock();
        let due = logged.get(&reason.index()).is_none_or(|&last| now.since(last) >= ADVICE_PAUSE);
        if due {
            logged.insert(reason.index(), now);
        }
        due
    }
}

fn text(reason: Close) -> Option<&'static str> {
    Some(match reason {
        Close::TlsToPlainPort => {
            "TLS was sent to the DERP listener, which speaks plain HTTP. Make the proxy end TLS and connect \
             with http://, or give the relay a certificate."
        }
        Close::PlainHttpToTlsPort => {
            "something other than TLS was sent to the DERP listener. If a proxy sent it, make that connect \
             with https://, or set tls to off."
        }
        Close::BadServerName => {
            "a client asked in TLS for a server name that is no DNS name, such as a number. If that is the HostName in \
             your DERP map, put this server's address there, or any name that ends in a letter."
        }
        Close::MissingUpgrade => {
            "a request for /derp had no Upgrade header for DERP. If a proxy sent it, make that pass the \
             Upgrade and Connection headers over HTTP/1.1."
        }
        Close::UnexpectedProxyHeader => {
            "a PROXY protocol header came from an address that is not trusted to send one. If that is your \
             proxy, list it in trusted-proxy and set proxy-header to proxy-protocol."
        }
        Close::BadProxyHeader => {
            "a trusted proxy sent no PROXY protocol header, or a malformed one. Turn the PROXY protocol on in \
             the proxy, or take this address out of trusted-proxy."
        }
        Close::MemoryBudget => {
            "a newcomer was turned away, because the memory budget is spent. If the clients are yours, give the \
             relay more memory."
        }
        Close::OpenFileLimit => {
            "a newcomer was turned away, because clients hold every descriptor that they may. Raise the open-file \
             limit (LimitNOFILE)."
        }
        Close::CrowdedOut => {
            "too many connections are logging in at once, so the slowest give way. If they are your clients, give \
             the relay more memory or raise the open-file limit (LimitNOFILE)."
        }
        _ => return None,
    })
}

// Why a connection ended before its login.

pub(super) async fn within<T>(
    deadline: Instant,
    step: impl Future<Output = Result<T, Close>>,
) -> Result<T, Close> {
    timeout_at(deadline, step).await.unwrap_or(Err(Close::LoginTimeout))
}

pub(super) fn close_reason(error: io::Error) -> Close {
    // rustls 0.23 cannot be told to ignore such a name.
    const NO_NAME: rustls::Error =
        rustls::Error::PeerMisbehaved(rustls::PeerMisbehaved::ServerNameMustContainOneHostName);
    match error.kind() {
        io::ErrorKind::InvalidData
            if error.get_ref().and_then(|inner| inner.downcast_ref()) == Some(&NO_NAME) =>
        {
            Close::BadServerName
        }
        io::ErrorKind::InvalidData => {
            tracing::debug!("TLS failed: {}", relayd_dial::plain_io(&error));
            Close::TlsFailed
        }
        io::ErrorKind::OutOfMemory => Close::MemoryBudget,
        _ => Close::ClosedBeforeLogin,
    }
}

// What a login runs over: the connection itself, or a WebSocket inside it.

pub(super) struct Channel {
    stream: HandshakeStream,
    /// With the DERP bytes that it has carried and that are not yet consumed.
    websocket: Option<(WebSocket, Vec<u8>)>,
}

impl Channel {
    /// Answers the upgrade, and sends the first DERP bytes.
    pub async fn open(
        mut stream: HandshakeStream,
        upgrade: Upgrade,
        server: &NodeKey,
        greeting: Vec<u8>,
    ) -> Result<Self, Close> {
        stream.consume(upgrade.head_len);
        let mut channel = Self { stream, websocket: None };
        let answer = match upgrade.switch {
            Switch::FastStart => Vec::new(),
            Switch::Derp => format!(
                "HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\nConnection: Upgrade\r\n\
                 Derp-Version: {PROTOCOL_VERSION}\r\nDerp-Public-Key: {}\r\n\r\n",
                hex::encode(server.as_bytes())
            )
            .into_bytes(),
            Switch::WebSocket(Ok(answer)) => {
                channel.websocket = Some(Default::default());
                answer
            }
            Switch::WebSocket(Err(refusal)) => {
                let _ = channel.stream.write_all(&refusal).await;
                let _ = channel.stream.shutdown().await;
                return Err(Close::BadWebSocket);
            }
        };
        let opening = [answer, channel.frame(greeting)].concat();
        channel.write(opening).await?;
        channel.decode()?;
        Ok(channel)
    }

    pub async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        let framed = self.frame(bytes);
        self.write(framed).await
    }

    fn frame(&mut self, bytes: Vec<u8>) -> Vec<u8> {
        let Some((websocket, _)) = &mut self.websocket else { return bytes };
        let mut batch = vec![bytes];
        websocket.encode(&mut batch, &mut Pool::default());
        batch.concat()
    }

    async fn write(&mut self, bytes: Vec<u8>) -> Result<(), Close> {
        self.stream.write_all(&bytes).await.map_err(close_reason)?;
        self.stream.flush().await.map_err(close_reason)
    }

    /// Reads once more, which may add to [`Self::buffered`].
    pub async fn fill(&mut self) -> Result<(), Close> {
        if self.websocket.as_ref().is_some_and(|(websocket, _)| websocket.owes_pong()) {
            self.send(Vec::new()).await?;
        }
        self.stream.fill().await.map_err(close_reason)?;
        self.decode()
    }

    fn decode(&mut self) -> Result<(), Close> {
        let Some((websocket, received)) = &mut self.websocket else { return Ok(()) };
        match websocket.decode(self.stream.buffered(), |bytes| received.extend_from_slice(bytes)) {
            Err(Close::ClientClosed) => return Err(Close::ClosedBeforeLogin),
            outcome => outcome?,
        }
        self.stream.consume(usize::MAX);
        self.stream.charge_buffers(received.capacity()).map_err(close_reason)
    }

    pub fn buffered(&self) -> &[u8] {
        self.websocket.as_ref().map_or(self.stream.buffered(), |(_, received)| received)
    }

    pub fn consume(&mut self, bytes: usize) {
        match &mut self.websocket {
            None => self.stream.consume(bytes),
            Some((_, received)) => drop(received.drain(..bytes.min(received.len()))),
        }
    }

    /// `welcome` is what the shard will write first.
    pub async fn hand_over(
        self,
        offload: Option<&Offload>,
        welcome: &mut Vec<u8>,
    ) -> Result<(Handover, Option<WebSocket>), Close> {
        let Self { stream, websocket } = self;
        // Kernel TLS takes over in mid-frame, which a WebSocket's shard could not continue.
        let kernel = offload.filter(|_| websocket.is_none()).and_then(|offload| offload.kernel_for(&stream));
        let mut handover = match kernel {
            // Boxed, so that other logins do not pay for its size.
            Some(kernel) => Box::pin(stream.hand_over_to_kernel(kernel, welcome)).await,
            None => stream.hand_over().await,
        }
        .map_err(close_reason)?;
        let websocket = websocket.map(|(websocket, received)| {
            handover.early_data = received;
            websocket
        });
        Ok((handover, websocket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reason_is_logged_once_a_minute() {
        let advice = Advice::default();
        let due = |reason, seconds: u64| advice.is_due(reason, Moment::from_micros(seconds * 1_000_000));
        assert_eq!([0, 59, 60, 61].map(|at| due(Close::MissingUpgrade, at)), [true, false, true, false]);
        assert!(due(Close::TlsToPlainPort, 61));
    }
}
