//! Keeps the DERP connection to one relay up, and moves frames over it.

use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use relayd_dial::{Backoff, Dialer, FrameReader, Step, Stream, Welcome};
use relayd_wire::derp::{HEALTH_TEXT_BYTES, PING_LEN, kind, split_key};
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout};

use crate::Error;
use crate::losses::Loss;
use crate::network::{Change, Network};
use crate::shared::{Link, Shared};

/// How long a datagram from DERP waits for room in the receive queue.
const RECEIVE_WAIT: Duration = Duration::from_millis(100);
/// The size from which a write to the server takes no further datagrams.
const WRITE_BYTES: usize = 16 << 10;
/// What the kernel may hold unsent. The rest waits in the queue, where its age is known.
#[cfg(target_os = "linux")]
const UNSENT_BYTES: u32 = 32 << 10;
/// The first and the longest pause before the server is dialled again.
const REDIAL: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];
/// How long after losing the relay a client expects it back, as from a restart.
const RESTART: Duration = Duration::from_secs(10);
/// The pause between dials while the relay restarts and its port is closed.
const RESTART_REDIAL: Duration = Duration::from_millis(100);
/// How long the server may send nothing before it is pinged, and how long it then has to answer.
const SERVER_SILENCE: Duration = Duration::from_secs(15);
const PONG_WAIT: Duration = Duration::from_secs(10);
/// How long one write may take.
const WRITE_TIME: Duration = Duration::from_secs(25);

const LOOP: &str = " The route to it has just changed. If that now leads into a VPN which this connection carries, it is a \
    loop: exempt the relay's address from the VPN's route.";

/// Hears how each relay's first dial went.
pub(crate) type FirstLogin = mpsc::Sender<Result<(), Error>>;

pub(crate) struct Derp {
    pub shared: Arc<Shared>,
    pub relay: usize,
}

impl Derp {
    /// Ends once the outbox is closed and what it held has been written.
    pub async fn run(self, dialer: Dialer, key: SecretKey, mut first_login: Option<FirstLogin>) {
        let (relay, outbox) = (dialer.url(), &self.link().outbox);
        let mut backoff = Backoff::new(REDIAL);
        let mut network = Network::default();
        let mut lost_at = None;
        // Set from a change of the route until the next login.
        let mut may_loop = false;
        loop {
            let attempt = async {
                let dialled = self.offline(dialer.dial_any_way(&key, tune)).await?;
                if let Ok((_, welcome)) = &dialled {
                    tracing::info!(%relay, offers_udp = welcome.info.allocator.is_some(), "connected to the relay");
                    self.logged_in(welcome, &dialer);
                }
                if let Some(report) = first_login.take() {
                    let _ = report.try_send(dialled.as_ref().map(drop).map_err(Error::of_dial));
                }
                let is_unreachable =
                    matches!(dialled, Err(relayd_dial::Error::Failed { step: Step::Connect, .. }));
                let is_restarting =
                    is_unreachable && lost_at.is_some_and(|lost: Instant| lost.elapsed() < RESTART);
                match dialled {
                    Ok((stream, welcome)) => {
                        may_loop = false;
                        let since = Instant::now();
                        let (reader, writer) = tokio::io::split(stream);
                        let Err(error) = tokio::select! {
                            ended = self.read(reader, welcome.early) => ended,
                            ended = self.write(writer) => ended,
                        };
                        self.logged_out();
                        if outbox.is_finished() {
                            return None;
                        }
                        tracing::warn!(%relay, "lost the relay, and will connect again: {error}");
                        lost_at = Some(Instant::now());
                        backoff.note_connection(since.elapsed());
                    }
                    Err(error) => {
                        let problem = error.to_string() + if may_loop && is_unreachable { LOOP } else { "" };
                        if self.link().status.lock().problem.replace(problem.clone()).as_ref()
                            != Some(&problem)
                        {
                            tracing::warn!(%relay, "cannot reach the relay, and will keep trying: {problem}");
                        }
                    }
                }
                self.offline(sleep(if is_restarting { RESTART_REDIAL } else { backoff.pause() })).await
            };
            // A change cuts a connection, a dial and a pause alike short.
            let change = tokio::select! {
                goes_on = attempt => if goes_on.is_some() { continue } else { return },
                change = network.changed(&dialer) => change,
            };
            tracing::info!(%relay, "connecting again, because {change}");
            self.logged_out();
            self.shared.with_paths(|paths, now| paths.moved(now));
            (may_loop, backoff) = (matches!(change, Change::Route([Some(_), Some(_)])), Backoff::new(REDIAL));
        }
    }

    fn link(&self) -> &Link {
        &self.shared.links[self.relay]
    }

    fn logged_in(&self, Welcome { server_key, info, .. }: &Welcome, dialer: &Dialer) {
        self.link().outbox.set_connected(true, self.shared.now());
        self.shared.with_paths(|paths, now| paths.logged_in(self.relay, *server_key, info.allocator, now));
        let mut status = self.link().status.lock();
        (status.is_connected, status.address, status.problem) = (true, dialer.last_address(), None);
        status.logins += 1;
    }

    fn logged_out(&self) {
        self.link().outbox.set_connected(false, self.shared.now());
        self.shared.with_paths(|paths, _| paths.logged_out(self.relay));
        self.link().status.lock().is_connected = false;
    }

    /// Does `work`, unless the client is closed with nothing to send.
    async fn offline<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        while !self.link().outbox.is_finished() {
            tokio::select! {
                outcome = &mut work => return Some(outcome),
                () = self.link().outbox.filled() => {}
            }
        }
        None
    }

    async fn read(&self, mut stream: ReadHalf<Box<dyn Stream>>, early: Vec<u8>) -> io::Result<Infallible> {
        let (shared, outbox) = (&self.shared, &self.link().outbox);
        let mut frames = FrameReader::new(early);
        let (mut caller_reads, mut has_pinged) = (true, false);
        loop {
            let patience = if has_pinged { PONG_WAIT } else { SERVER_SILENCE };
            let Ok(frame) = timeout(patience, frames.read(&mut stream)).await else {
                if std::mem::replace(&mut has_pinged, true) {
                    return Err(io::Error::other("the server fell silent"));
                }
                outbox.push_control(kind::PING, [&[0; PING_LEN]]);
                continue;
            };
            let frame = frame?;
            has_pinged = false;
            match (frame.kind, split_key(frame.body)) {
                (kind::RECV_PACKET, Some((from, packet))) => {
                    if !shared.with_paths(|paths, now| paths.on_derp(self.relay, from, packet, now)) {
                        continue;
                    }
                    // A caller that is slow pushes back through TCP. One that has stopped must not stop the rest.
                    let (inbox, payload) = shared.inbox_for(packet);
                    caller_reads = inbox.try_push(from, payload)
                        || (caller_reads && timeout(RECEIVE_WAIT, inbox.push(from, payload)).await.is_ok());
                    if !caller_reads {
                        shared.losses.add(Loss::ReceiveQueueFull, Some(from), 1);
                    }
                }
                (kind::PING, _) if frame.body.len() >= PING_LEN => {
                    outbox.push_control(kind::PONG, [&frame.body[..PING_LEN]]);
                }
                (kind::HEALTH, _) if !frame.body.is_empty() => {
                    let text =
                        String::from_utf8_lossy(&frame.body[..frame.body.len().min(HEALTH_TEXT_BYTES)]);
                    tracing::warn!("the relay reports a problem: {text:?}");
                }
                _ => {}
            }
        }
    }

    async fn write(&self, mut stream: WriteHalf<Box<dyn Stream>>) -> io::Result<Infallible> {
        let outbox = &self.link().outbox;
        let mut batch = Vec::new();
        while outbox.take(&mut batch, WRITE_BYTES, self.shared.now()) {
            if batch.is_empty() {
                outbox.filled().await;
                continue;
            }
            let written = async {
                // On a WebSocket each write is a message, and a server bounds those.
                for piece in batch.chunks(2 * WRITE_BYTES) {
                    stream.write_all(piece).await?;
                }
                stream.flush().await
            };
            timeout(WRITE_TIME, written)
                .await
                .map_err(|_| io::Error::other("the server does not read"))??;
            batch.clear();
        }
        // Reading goes on until the server hangs up. Closing with unread bytes would send a reset, which can discard
        // the last frames.
        stream.shutdown().await?;
        std::future::pending().await
    }
}

/// BBR does not take every loss for congestion. If the kernel refuses either option, the connection is only slower.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
fn tune(stream: &TcpStream) {
    #[cfg(target_os = "linux")]
    {
        let socket = socket2::SockRef::from(stream);
        let _ = (socket.set_tcp_congestion(b"bbr"), socket.set_tcp_notsent_lowat(UNSENT_BYTES));
    }
}
