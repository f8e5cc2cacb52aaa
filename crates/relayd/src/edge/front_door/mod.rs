//! The DERP listener: TLS, HTTP and the login, all away from the shards.
//!
//! An accepted connection takes a place in [`pending`]. This file then reads a [`proxy`]'s header if there is one, shakes
//! hands, and reads the [`request`]. A page is served at once, and an upgrade goes on to [`login`].

mod login;
mod pending;
mod proxy;
mod request;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Reason;
use relayd_common::limits::derp::LOGIN;
use relayd_derp::Close;
use relayd_runtime::{HandshakeStream, vital};
use relayd_sessions::ConnectionFlags;
use rustls::ServerConfig;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::login::{Advice, Caller, Logins, close_reason, within};
pub(crate) use self::login::{Edge, Handles};
use self::pending::{Answer, Places};
pub(crate) use self::proxy::Proxies;
use self::request::Request;
use crate::base::identity::answer_challenge;
use crate::base::listen::{ClosedPort, accept, backlog};

/// How soon a newcomer that found no place looks again.
const PENDING_RETRY: Duration = Duration::from_millis(20);
/// Probes after which a connection is closed.
const PROBES: usize = 100;
/// The life of a connection that asks for pages and never upgrades.
const HTTP_CONNECTION: Duration = Duration::from_secs(30);
/// The first read, which tells TLS from a PROXY header and from plain HTTP.
const FIRST_READ_BYTES: usize = 2048;

const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const SPEAK_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port speaks TLS: use https://.\n";
const SPEAK_PLAIN: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port speaks plain HTTP: use http://.\n";

struct FrontDoor {
    handles: Handles,
    places: Mutex<Places<oneshot::Sender<()>>>,
    place_released: Notify,
    logins: Logins,
    advice: Advice,
}

/// A connection's place at the door, until it has logged in.
struct Place {
    door: Arc<FrontDoor>,
    number: u64,
    /// Ends when the connection must give way.
    lost: oneshot::Receiver<()>,
}

impl Drop for Place {
    fn drop(&mut self) {
        self.door.places.lock().release(self.number);
        self.door.place_released.notify_one();
    }
}

/// Starts `acceptors` tasks on one listener, so that no single thread limits the rate of logins. During a drain the port is closed.
pub(crate) fn spawn(handles: Handles, listener: std::net::TcpListener, acceptors: usize) -> io::Result<()> {
    let (core, backlog) = (handles.derp.core.clone(), backlog(&handles.shares.budget));
    let door = Arc::new(FrontDoor {
        logins: Logins::default(),
        handles,
        places: Mutex::new(Places::new()),
        place_released: Notify::new(),
        advice: Advice::default(),
    });
    let start = move |listener: &std::net::TcpListener| {
        let listener = Arc::new(TcpListener::from_std(listener.try_clone()?)?);
        io::Result::Ok(JoinSet::from_iter(
            (0..acceptors).map(|_| vital(door.clone().accept_all(listener.clone()))),
        ))
    };
    let mut accepting = start(&listener)?;
    let mut drain = core.drain.subscribe();
    tokio::spawn(core.stopping.clone().run_until_cancelled_owned(vital(async move {
        while drain.wait_for(Option::is_some).await.is_ok() {
            accepting.shutdown().await;
            let closed = ClosedPort::new(&listener, backlog);
            let _ = drain.wait_for(Option::is_none).await.map(drop);
            drop(closed);
            accepting = loop {
                match start(&listener) {
                    Ok(accepting) => break accepting,
                    Err(cause) => tracing::warn!("cannot accept connections again yet: {cause}"),
                }
                sleep(Duration::from_secs(1)).await;
            };
        }
    })));
    Ok(())
}

impl FrontDoor {
    async fn accept_all(self: Arc<Self>, listener: Arc<TcpListener>) {
        loop {
            let (socket, address) = accept(&listener).await;
            if self.handles.shares.tcp.is_some() {
                // It fails only if the connection is gone already.
                let _ = relayd_runtime::hold_at_floor(&socket);
            }
            match self.place(address).await {
                Ok(place) => drop(tokio::spawn(Self::receive(place, socket, address))),
                Err(reason) => self.note_close(reason, address),
            }
        }
    }

    async fn place(self: &Arc<Self>, address: SocketAddr) -> Result<Place, Close> {
        let handles = &self.handles;
        if !handles.metering.admits_connection(handles.derp.core.clock.now()) {
            return Err(Close::OverConnectionRate);
        }
        handles.edge.arrivals.connections.add(1);
        let network =
            (!self.handles.edge.proxies.trusts(address.ip())).then(|| relayd_common::network(&address));
        loop {
            let (handle, lost) = oneshot::channel();
            let places = handles.shares.pending_places();
            let answer = self.places.lock().ask(network, places, handles.derp.core.clock.now(), || handle);
            match answer {
                Answer::Granted(number) => return Ok(Place { door: self.clone(), number, lost }),
                Answer::Refused => return Err(Close::CrowdedOut),
                Answer::Wait => drop(timeout(PENDING_RETRY, self.place_released.notified()).await),
            }
        }
    }

    async fn receive(mut place: Place, socket: TcpStream, mut address: SocketAddr) {
        let outcome = tokio::select! {
            biased;
            outcome = place.door.lead_to_shard(socket, &mut address) => outcome,
            _ = &mut place.lost => Err(Close::CrowdedOut),
        };
        match outcome {
            Ok(()) => {
                place.door.places.lock().note_login(place.number, place.door.handles.derp.core.clock.now())
            }
            Err(reason) => place.door.note_close(reason, address),
        }
    }

    fn note_close(&self, reason: Close, address: SocketAddr) {
        tracing::debug!(%address, reason = reason.label(), "connection ended before a login");
        self.advice.give(reason, address, self.handles.derp.core.clock.now());
        self.handles.derp.closes.add(reason, 1);
    }

    /// `address` becomes the client's as soon as a trusted proxy has named it.
    async fn lead_to_shard(&self, socket: TcpStream, address: &mut SocketAddr) -> Result<(), Close> {
        let mut deadline = Instant::now() + LOGIN;
        let (tls, witness) = self.handles.identity.tls_for_client();
        let mut stream = within(deadline, self.open(socket, tls, address)).await?;
        let (peer, counts) = (*address, &self.handles.edge.arrivals);
        let mut request = within(deadline, self.read_request(&mut stream, peer, address)).await?;
        for _ in 0..PROBES {
            let Request::Probe(length) = request else { break };
            deadline = Instant::now() + LOGIN;
            within(deadline, Box::pin(self.answer_probe(&mut stream, length, *address))).await?;
            request = within(deadline, self.read_request(&mut stream, peer, address))
                .await
                .map_err(|_| Close::PageServed)?;
        }
        let retired = self.handles.pages.options.retired;
        match request {
            Request::Upgrade(upgrade) if !retired => {
                counts.upgrades.add(1);
                counts.websockets.add(matches!(upgrade.switch, request::Switch::WebSocket(_)).into());
                let ideal_node = upgrade.ideal_node.as_deref();
                let flags = ConnectionFlags {
                    not_ideal: ideal_node.is_some(),
                    rotation: witness.and_then(|witness| witness.known_rotation(ideal_node)),
                    ..ConnectionFlags::default()
                };
                let caller = Caller { stream, upgrade, address: *address, flags };
                self.logins.run(&self.handles, &self.advice, caller, deadline).await
            }
            _ => {
                let served =
                    timeout(HTTP_CONNECTION, Box::pin(self.handles.pages.serve(stream, *address))).await;
                Err(match served {
                    Ok(true) if request == Request::MissingUpgrade && !retired => Close::MissingUpgrade,
                    Ok(true) => Close::PageServed,
                    _ => Close::BadRequest,
                })
            }
        }
    }

    async fn answer_probe(
        &self,
        stream: &mut HandshakeStream,
        length: usize,
        client: SocketAddr,
    ) -> Result<(), Close> {
        let head = stream.buffered().get(..length).unwrap_or_default();
        let answer = self.handles.pages.answer_head(head, client).await.ok_or(Close::BadRequest)?;
        stream.consume(length);
        stream.write_all(&answer).await.and(stream.flush().await).map_err(close_reason)
    }

    async fn open(
        &self,
        mut socket: TcpStream,
        tls: Option<Arc<ServerConfig>>,
        address: &mut SocketAddr,
    ) -> Result<HandshakeStream, Close> {
        let first = self.read_past_preamble(&mut socket, address).await?;
        match (first.starts_with(&[TLS_HANDSHAKE_RECORD]), tls.is_some()) {
            (true, false) => {
                hint(socket, SPEAK_PLAIN).await;
                return Err(Close::TlsToPlainPort);
            }
            (false, true) => {
                hint(socket, SPEAK_TLS).await;
                return Err(Close::PlainHttpToTlsPort);
            }
            _ => {}
        }
        let mut stream = HandshakeStream::accept(socket, tls, &first).map_err(close_reason)?;
        drop(first);
        stream.draw_on(&self.handles.shares.logins);
        if self.handles.shares.tcp.is_some() {
            stream.note_at_floor();
        }
        Ok(stream)
    }

    /// `peer` may be a proxy, which names the `client` of each request anew.
    async fn read_request(
        &self,
        stream: &mut HandshakeStream,
        peer: SocketAddr,
        client: &mut SocketAddr,
    ) -> Result<Request, Close> {
        loop {
            if answer_challenge(stream).await {
                return Err(Close::AcmeChallenge);
            }
            let find_client =
                |headers: &[httparse::Header]| *client = self.handles.edge.proxies.client_of(peer, headers);
            match Request::parse(stream.buffered(), find_client) {
                Some(request) => {
                    let by_version = &self.handles.edge.arrivals.tls_requests;
                    stream.is_tls_1_3().inspect(|&is_1_3| by_version[usize::from(is_1_3)].add(1));
                    return Ok(request);
                }
                None => stream.fill().await.map_err(close_reason)?,
            }
        }
    }

    /// Returns the first bytes that are the client's own, of which there is at least one.
    async fn read_past_preamble(
        &self,
        socket: &mut TcpStream,
        address: &mut SocketAddr,
    ) -> Result<Vec<u8>, Close> {
        let mut bytes = Vec::with_capacity(FIRST_READ_BYTES);
        let (client, length) = loop {
            read_more(socket, &mut bytes).await?;
            if let Some(found) = self.handles.edge.proxies.read_preamble(*address, &bytes)? {
                break found;
            }
        };
        *address = client;
        bytes.drain(..length);
        if bytes.is_empty() {
            read_more(socket, &mut bytes).await?;
        }
        Ok(bytes)
    }
}

/// The answer ends where the connection does, so that must not be a reset.
async fn hint(mut socket: TcpStream, answer: &[u8]) {
    let _ = socket2::SockRef::from(&socket).set_linger(None);
    let _ = socket.write_all(answer).await;
}

async fn read_more(socket: &mut TcpStream, bytes: &mut Vec<u8>) -> Result<(), Close> {
    match socket.read_buf(bytes).await.map_err(close_reason)? {
        0 => Err(Close::ClosedBeforeLogin),
        _ => Ok(()),
    }
}
