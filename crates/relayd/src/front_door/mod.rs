//! The DERP listener: TLS, HTTP and the login, all away from the shards.

mod advice;
mod channel;
mod login;
pub(crate) mod pages;
mod proxy;
mod request;
mod websocket;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::Reason;
use relayd_common::limits::derp::{
    ACCEPT_PAUSE, HTTP_CONNECTION, LARGE_LOGINS, LOGIN, PENDING_GRACE, REFUSALS_HELD,
};
use relayd_common::limits::front_door::FIRST_READ_BYTES;
use relayd_derp::Close;
use relayd_runtime::HandshakeStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::TaskTracker;

use self::advice::Advice;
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
    pending: Arc<Semaphore>,
    /// Notified when every place is taken. Waiters wake in order, so the oldest gives way.
    crowded: Notify,
    large_logins: Semaphore,
    refusals: Semaphore,
    advice: Advice,
    bridges: TaskTracker,
}

/// Starts `acceptors` tasks on one listener, so that no single thread limits the rate of logins. The tasks
/// of WebSocket clients join `bridges`.
pub(crate) fn spawn(context: Arc<Context>, listener: TcpListener, acceptors: usize, bridges: TaskTracker) {
    let places = context.budget.pending_connections;
    let (pending, refusals) =
        (Arc::new(Semaphore::new(places)), Semaphore::new(REFUSALS_HELD.min(places / 2)));
    let door = Arc::new(FrontDoor {
        context,
        listener,
        pending,
        crowded: Notify::new(),
        large_logins: Semaphore::new(LARGE_LOGINS),
        refusals,
        advice: Advice::default(),
        bridges,
    });
    for _ in 0..acceptors {
        let (door, stopping) = (door.clone(), door.context.stopping.clone());
        tokio::spawn(stopping.run_until_cancelled_owned(async move {
            let _guard = relayd_runtime::Vital;
            while let Ok(place) = door.place().await {
                let (socket, address) = accept(&door.listener).await;
                if !door.context.metering.admits_connection(door.context.clock.now()) {
                    door.context.derp.closes.add(Close::OverConnectionRate, 1);
                    continue;
                }
                tokio::spawn(door.clone().receive(socket, address, place));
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
    async fn place(&self) -> Result<OwnedSemaphorePermit, tokio::sync::AcquireError> {
        if self.pending.available_permits() == 0 {
            self.crowded.notify_one();
        }
        self.pending.clone().acquire_owned().await
    }

    /// Ends when a connection that has had its time must give way, so that idle ones cannot bar the door.
    async fn crowded_out(&self) {
        tokio::time::sleep(PENDING_GRACE).await;
        loop {
            self.crowded.notified().await;
            if self.pending.available_permits() == 0 {
                return;
            }
        }
    }

    async fn receive(
        self: Arc<Self>,
        socket: TcpStream,
        mut address: SocketAddr,
        _place: OwnedSemaphorePermit,
    ) {
        let outcome = tokio::select! {
            biased;
            outcome = self.lead_to_shard(socket, &mut address) => outcome,
            () = self.crowded_out() => Err(Close::CrowdedOut),
        };
        if let Err(reason) = outcome {
            tracing::debug!(%address, reason = reason.label(), "connection ended before a login");
            self.advice.give(reason, address, self.context.clock.now());
            self.context.derp.closes.add(reason, 1);
        }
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
                let _ = socket.write_all(SPEAK_PLAIN).await;
                return Err(Close::TlsToPlainPort);
            }
            (false, true) => {
                let _ = socket.write_all(SPEAK_TLS).await;
                return Err(Close::PlainHttpToTlsPort);
            }
            _ => {}
        }
        let mut stream = HandshakeStream::accept(socket, tls, &first).map_err(close_reason)?;
        drop(first);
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
    if error.kind() == io::ErrorKind::InvalidData {
        tracing::debug!("TLS failed: {error}");
        Close::TlsFailed
    } else {
        Close::ClosedBeforeLogin
    }
}
