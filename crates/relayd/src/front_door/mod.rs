//! The DERP listener: TLS, HTTP and the login, all away from the shards.

mod advice;
mod channel;
mod login;
pub(crate) mod pages;
mod pending;
mod proxy;
mod request;
mod websocket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd_common::limits::derp::{ACCEPT_PAUSE, HTTP_CONNECTION, LOGIN, PENDING_RETRY, REFUSALS_HELD};
use relayd_common::limits::front_door::FIRST_READ_BYTES;
use relayd_common::{Reason, Share};
use relayd_derp::Close;
use relayd_runtime::HandshakeStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout, timeout_at};

use self::advice::Advice;
use self::pending::{Answer, Places};
pub use self::proxy::ProxyHeader;
pub(crate) use self::proxy::{Proxies, parse_range};
use self::request::Request;
use crate::context::Context;

const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const SPEAK_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port speaks TLS: use https://.\n";
const SPEAK_PLAIN: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port speaks plain HTTP: use http://.\n";

struct FrontDoor {
    context: Arc<Context>,
    listener: TcpListener,
    places: Mutex<Places<oneshot::Sender<()>>>,
    place_released: Notify,
    /// Refused clients that are being kept connected.
    refusals: Share,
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

/// Starts `acceptors` tasks on one listener, so that no single thread limits the rate of logins.
pub(crate) fn spawn(context: Arc<Context>, listener: TcpListener, acceptors: usize) {
    let door = Arc::new(FrontDoor {
        refusals: Share::new(REFUSALS_HELD),
        context,
        listener,
        places: Mutex::new(Places::new()),
        place_released: Notify::new(),
        advice: Advice::default(),
    });
    for _ in 0..acceptors {
        let (door, stopping) = (door.clone(), door.context.stopping.clone());
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            let _guard = relayd_runtime::Vital;
            loop {
                let (socket, address) = accept(&door.listener).await;
                if door.context.shares.tcp.is_some() {
                    // It fails only if the connection is gone already.
                    let _ = relayd_runtime::hold_at_floor(&socket);
                }
                match door.place(address).await {
                    Ok(place) => drop(tokio::spawn(FrontDoor::receive(place, socket, address))),
                    Err(reason) => door.note_close(reason, address),
                }
            }
        }));
    }
}

/// The next connection. Running out of descriptors only makes it wait.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((socket, address)) => {
                return (socket, proxy::canonical(address));
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    tracing::warn!(
                        "cannot accept connections: {error}. Raise the open-file limit (LimitNOFILE)."
                    );
                }
                tokio::time::sleep(ACCEPT_PAUSE).await;
            }
        }
    }
}

impl FrontDoor {
    async fn place(self: &Arc<Self>, address: SocketAddr) -> Result<Place, Close> {
        let context = &self.context;
        if !context.metering.admits_connection(context.clock.now()) {
            return Err(Close::OverConnectionRate);
        }
        let network = (!context.proxies.trusts(address.ip())).then(|| relayd_common::network(&address));
        loop {
            let (handle, lost) = oneshot::channel();
            let places = context.shares.pending_places();
            let answer = self.places.lock().ask(network, places, context.clock.now(), || handle);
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
            Ok(()) => place.door.places.lock().note_login(place.number, place.door.context.clock.now()),
            Err(reason) => place.door.note_close(reason, address),
        }
    }

    fn note_close(&self, reason: Close, address: SocketAddr) {
        tracing::debug!(%address, reason = reason.label(), "connection ended before a login");
        self.advice.give(reason, address, self.context.clock.now());
        self.context.derp.closes.add(reason, 1);
    }

    /// `address` becomes the client's as soon as a trusted proxy has named it.
    async fn lead_to_shard(&self, socket: TcpStream, address: &mut SocketAddr) -> Result<(), Close> {
        let deadline = Instant::now() + LOGIN;
        let (stream, request) = within(deadline, self.read_request(socket, address)).await?;
        let retired = self.context.settings.site.retired;
        match request {
            Request::Upgrade(upgrade) if !retired => {
                self.context.site.upgrades.add(1);
                self.context
                    .site
                    .websocket_upgrades
                    .add(matches!(upgrade.switch, request::Switch::WebSocket(_)).into());
                login::run(self, stream, upgrade, *address, deadline).await
            }
            _ => {
                let served =
                    timeout(HTTP_CONNECTION, Box::pin(pages::serve(&self.context, stream, *address))).await;
                Err(match served {
                    Ok(true) if request == Request::MissingUpgrade && !retired => Close::MissingUpgrade,
                    Ok(true) => Close::PageServed,
                    _ => Close::BadRequest,
                })
            }
        }
    }

    async fn read_request(
        &self,
        mut socket: TcpStream,
        address: &mut SocketAddr,
    ) -> Result<(HandshakeStream, Request), Close> {
        let first = self.read_past_preamble(&mut socket, address).await?;
        let tls = self.context.identity.tls.clone();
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
        stream.draw_on(&self.context.shares.logins);
        if self.context.shares.tcp.is_some() {
            stream.note_at_floor();
        }
        loop {
            if crate::identity::answer_challenge(&mut stream).await {
                return Err(Close::AcmeChallenge);
            }
            let find_client =
                |headers: &[httparse::Header]| *address = self.context.proxies.client_of(*address, headers);
            match Request::parse(stream.buffered(), find_client) {
                Some(request) => return Ok((stream, request)),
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
            if let Some(found) = self.context.proxies.read_preamble(*address, &bytes)? {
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

async fn within<T>(deadline: Instant, step: impl Future<Output = Result<T, Close>>) -> Result<T, Close> {
    timeout_at(deadline, step).await.unwrap_or(Err(Close::LoginTimeout))
}

fn close_reason(error: io::Error) -> Close {
    match error.kind() {
        io::ErrorKind::InvalidData => {
            tracing::debug!("TLS failed: {error}");
            Close::TlsFailed
        }
        io::ErrorKind::OutOfMemory => Close::MemoryBudget,
        _ => Close::ClosedBeforeLogin,
    }
}
