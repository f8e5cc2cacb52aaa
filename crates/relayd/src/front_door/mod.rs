//! The DERP listener: TLS, HTTP and the login, all away from the shards.

mod login;
mod pages;
mod request;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::Reason;
use relayd_common::limits::derp::{ACCEPT_PAUSE, HTTP_CONNECTION, LOGIN, REFUSALS_HELD};
use relayd_derp::Close;
use relayd_runtime::HandshakeStream;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use self::request::Request;
use crate::context::Context;

const TLS_HANDSHAKE_RECORD: u8 = 0x16;
const FIRST_READ_BYTES: usize = 2048;
const SPEAK_TLS: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\nThis port speaks TLS: use https://.\n";

struct FrontDoor {
    context: Arc<Context>,
    listener: TcpListener,
    pending: Arc<Semaphore>,
    refusals: Semaphore,
}

/// Starts `acceptors` tasks on one listener, so that no single thread limits the rate of logins.
pub(crate) fn spawn(context: Arc<Context>, listener: TcpListener, acceptors: usize) {
    let places = context.budget.pending_connections;
    let (pending, refusals) =
        (Arc::new(Semaphore::new(places)), Semaphore::new(REFUSALS_HELD.min(places / 2)));
    let door = Arc::new(FrontDoor { context, listener, pending, refusals });
    for _ in 0..acceptors {
        let door = door.clone();
        tokio::spawn(async move {
            while let Ok(place) = door.pending.clone().acquire_owned().await {
                let (socket, address) = accept(&door.listener).await;
                tokio::spawn(door.clone().receive(socket, address, place));
            }
        });
    }
}

/// The next connection. Running out of descriptors only makes it wait.
pub(crate) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    let mut warned = false;
    loop {
        match listener.accept().await {
            Ok((socket, address)) => {
                return (socket, SocketAddr::new(address.ip().to_canonical(), address.port()));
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
    async fn receive(self: Arc<Self>, socket: TcpStream, address: SocketAddr, _place: OwnedSemaphorePermit) {
        if let Err(reason) = self.lead_to_shard(socket, address).await {
            tracing::debug!(%address, reason = reason.label(), "connection ended before a login");
            self.context.derp.closes.add(reason, 1);
        }
    }

    async fn lead_to_shard(&self, socket: TcpStream, address: SocketAddr) -> Result<(), Close> {
        let deadline = Instant::now() + LOGIN;
        let (stream, request) = within(deadline, self.read_request(socket)).await?;
        match request {
            Request::Upgrade(upgrade) => login::run(self, stream, upgrade, address, deadline).await,
            Request::Page => {
                let served = timeout(HTTP_CONNECTION, Box::pin(pages::serve(stream))).await;
                Err(if served == Ok(true) { Close::PageServed } else { Close::BadRequest })
            }
        }
    }

    async fn read_request(&self, mut socket: TcpStream) -> Result<(HandshakeStream, Request), Close> {
        let (tls, mut first) = (self.context.identity.tls.clone(), Vec::with_capacity(FIRST_READ_BYTES));
        socket.read_buf(&mut first).await.map_err(close_reason)?;
        match (*first.first().ok_or(Close::ClosedBeforeLogin)? == TLS_HANDSHAKE_RECORD, tls.is_some()) {
            (true, false) => return Err(Close::TlsToPlainPort),
            (false, true) => {
                let _ = socket.write_all(SPEAK_TLS).await;
                return Err(Close::PlainHttpToTlsPort);
            }
            _ => {}
        }
        let mut stream = HandshakeStream::accept(socket, tls, &first).map_err(close_reason)?;
        drop(first);
        loop {
            match Request::parse(stream.buffered()) {
                Some(request) => return Ok((stream, request)),
                None => stream.fill().await.map_err(close_reason)?,
            }
        }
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
