//! Keeps the DERP connection up, and moves frames over it.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::client::SEND_QUEUE;
use relayd_dial::{Backoff, Dialer, FrameReader, Step, Stream, Welcome};
use relayd_wire::derp::{HEALTH_TEXT_BYTES, PING_LEN, kind, put_frame, split_key};
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::TcpStream;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};

use crate::network::{Change, Network};
use crate::shared::{Loss, Shared};
use crate::staleness::Staleness;
use crate::{Error, NodeKey};

/// How long a datagram from DERP waits for room in the receive queue.
const RECEIVE_WAIT: Duration = Duration::from_millis(100);
/// How long a datagram may wait for a login.
const BACKLOG_AGE: Duration = Duration::from_secs(5);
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
/// Between pings to the server.
const SERVER_PING: Duration = Duration::from_secs(10);
/// How long the server may send nothing, or take over one write.
const SERVER_SILENCE: Duration = Duration::from_secs(25);

const LOOP: &str = " The route to it has just changed. If that now leads into a VPN which this connection carries, it is a \
    loop: exempt the relay's address from the VPN's route.";

pub(crate) type FirstLogin = oneshot::Sender<Result<(), Error>>;
/// A frame, and when it was sent.
pub(crate) type Queued = (Moment, Vec<u8>);
/// Those that wait for a login.
type Backlog = VecDeque<Queued>;

pub(crate) struct Connection {
    pub shared: Arc<Shared>,
    pub data: mpsc::Receiver<Queued>,
    pub drop_stale: bool,
    pub control: mpsc::Receiver<Vec<u8>>,
    pub inbox: mpsc::Sender<(NodeKey, Vec<u8>)>,
}

impl Connection {
    /// Ends once `data` is closed and what it held has been written.
    pub async fn run(mut self, dialer: Dialer, key: SecretKey, mut first_login: Option<FirstLogin>) {
        let mut backlog = Backlog::new();
        let mut backoff = Backoff::new(REDIAL);
        let mut network = Network::default();
        let mut logged = None;
        let mut lost_at = None;
        // Set from a change of the route until the next login.
        let mut may_loop = false;
        loop {
            let attempt = async {
                let dialled = self.offline(&mut backlog, dialer.dial_any_way(&key, tune)).await?;
                if let Ok((_, Welcome { server_key, info, .. })) = &dialled {
                    tracing::info!(server = %server_key, offers_udp = info.allocator.is_some(), "connected to the relay");
                    self.shared.with_paths(|paths, now| paths.logged_in(*server_key, info.allocator, now));
                }
                if let Some(report) = first_login.take() {
                    let _ = report.send(dialled.as_ref().map(drop).map_err(Error::of_dial));
                }
                let is_unreachable =
                    matches!(dialled, Err(relayd_dial::Error::Failed { step: Step::Connect, .. }));
                let is_restarting =
                    is_unreachable && lost_at.is_some_and(|lost: Instant| lost.elapsed() < RESTART);
                match dialled {
                    Ok((stream, welcome)) => {
                        (logged, may_loop) = (None, false);
                        let since = Instant::now();
                        let Err(error) = self.serve(stream, welcome.early, &mut backlog).await;
                        self.shared.with_paths(|paths, _| paths.logged_out());
                        if self.data.is_closed() && self.data.is_empty() {
                            return None;
                        }
                        tracing::warn!("lost the relay, and will connect again: {error}");
                        lost_at = Some(Instant::now());
                        backoff.note_connection(since.elapsed());
                    }
                    Err(error) => {
                        let problem = error.to_string() + if may_loop && is_unreachable { LOOP } else { "" };
                        if logged.replace(problem.clone()).as_ref() != Some(&problem) {
                            tracing::warn!("cannot reach the relay, and will keep trying: {problem}");
                        }
                    }
                }
                let pause = if is_restarting { RESTART_REDIAL } else { backoff.pause() };
                self.offline(&mut backlog, sleep(pause)).await
            };
            // A change cuts a connection, a dial and a pause alike short.
            let change = tokio::select! {
                goes_on = attempt => if goes_on.is_some() { continue } else { return },
                change = network.changed(&dialer) => change,
            };
            tracing::info!("connecting again, because {change}");
            self.shared.with_paths(|paths, _| paths.logged_out());
            (may_loop, backoff) = (matches!(change, Change::Route([Some(_), Some(_)])), Backoff::new(REDIAL));
        }
    }

    /// Does `work`, and meanwhile keeps senders from waiting. `None` if the client is closed with nothing to send.
    async fn offline<T>(&mut self, backlog: &mut Backlog, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let mut is_open = true;
        while is_open || !backlog.is_empty() {
            tokio::select! {
                outcome = &mut work => return Some(outcome),
                frame = self.data.recv(), if is_open => {
                    let Some(frame) = frame else {
                        is_open = false;
                        continue;
                    };
                    if backlog.len() >= SEND_QUEUE {
                        backlog.pop_front();
                        self.shared.count(Loss::Disconnected);
                    }
                    backlog.push_back(frame);
                }
                Some(_) = self.control.recv() => {}
            }
        }
        None
    }

    async fn serve(
        &mut self,
        stream: Box<dyn Stream>,
        early: Vec<u8>,
        backlog: &mut Backlog,
    ) -> io::Result<Infallible> {
        let Self { shared, data, control, inbox, drop_stale } = self;
        let mut held = Vec::new();
        for (since, frame) in backlog.drain(..) {
            if shared.now().since(since) < BACKLOG_AGE {
                held.extend(frame);
            } else {
                shared.count(Loss::Disconnected);
            }
        }
        let mut staleness = Staleness::default();
        let keep = |(queued, frame): Queued| {
            let is_stale = *drop_stale && staleness.is_stale(queued, shared.now());
            if is_stale {
                shared.count(Loss::Stale);
            }
            if is_stale { Vec::new() } else { frame }
        };
        let (reader, writer) = tokio::io::split(stream);
        tokio::select! {
            ended = read(shared, reader, early, inbox) => ended,
            ended = write(writer, held, data, control, keep) => ended,
        }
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

async fn read(
    shared: &Shared,
    mut stream: ReadHalf<Box<dyn Stream>>,
    early: Vec<u8>,
    inbox: &mpsc::Sender<(NodeKey, Vec<u8>)>,
) -> io::Result<Infallible> {
    let mut frames = FrameReader::new(early);
    let mut caller_reads = true;
    loop {
        let next = timeout(SERVER_SILENCE, frames.read(&mut stream)).await;
        let frame = next.map_err(|_| io::Error::other("the server fell silent"))??;
        match (frame.kind, split_key(frame.body)) {
            (kind::RECV_PACKET, Some((from, packet))) => {
                if !shared.with_paths(|paths, now| paths.on_derp(from, packet, now)) {
                    continue;
                }
                // A caller that is slow pushes back through TCP. One that has stopped must not stop the rest.
                caller_reads = match caller_reads {
                    true => inbox.send_timeout((from, packet.to_vec()), RECEIVE_WAIT).await.is_ok(),
                    false => inbox.try_send((from, packet.to_vec())).is_ok(),
                };
                if !caller_reads {
                    shared.count(Loss::ReceiveQueueFull);
                }
            }
            (kind::PING, _) if frame.body.len() >= PING_LEN => {
                let mut pong = Vec::new();
                put_frame(&mut pong, kind::PONG, [&frame.body[..PING_LEN]]);
                shared.send_control(pong);
            }
            (kind::HEALTH, _) if !frame.body.is_empty() => {
                let text = String::from_utf8_lossy(&frame.body[..frame.body.len().min(HEALTH_TEXT_BYTES)]);
                tracing::warn!("the relay reports a problem: {text:?}");
            }
            _ => {}
        }
    }
}

async fn write(
    mut stream: WriteHalf<Box<dyn Stream>>,
    mut batch: Vec<u8>,
    data: &mut mpsc::Receiver<Queued>,
    control: &mut mpsc::Receiver<Vec<u8>>,
    mut keep: impl FnMut(Queued) -> Vec<u8>,
) -> io::Result<Infallible> {
    let mut pings = interval_at(Instant::now() + SERVER_PING, SERVER_PING);
    pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let written = async {
            // On a WebSocket each write is a message, and a server bounds those.
            for piece in batch.chunks(2 * WRITE_BYTES) {
                stream.write_all(piece).await?;
            }
            stream.flush().await
        };
        timeout(SERVER_SILENCE, written)
            .await
            .map_err(|_| io::Error::other("the server does not read"))??;
        batch.clear();
        batch.shrink_to(2 * WRITE_BYTES);
        tokio::select! {
            biased;
            _ = pings.tick() => put_frame(&mut batch, kind::PING, [&[0; PING_LEN]]),
            Some(frame) = control.recv() => batch.extend(frame),
            frame = data.recv() => match frame {
                Some(frame) => batch.extend(keep(frame)),
                None => break,
            },
        }
        while batch.len() < WRITE_BYTES
            && let Ok(frame) = data.try_recv()
        {
            batch.extend(keep(frame));
        }
    }
    // Reading goes on until the server hangs up. Closing with unread bytes would send a reset, which can discard
    // the last frames.
    stream.shutdown().await?;
    std::future::pending().await
}
