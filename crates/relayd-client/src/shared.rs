//! Joins the path logic to the clock, the sockets and the DERP connection.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::{Moment, Reason, Tally, reasons};
use relayd_wire::derp::{HEADER_LEN, kind, put_frame};
use relayd_wire::key::{KEY_LEN, NodeKey};
use socket2::SockRef;
use tokio::net::UdpSocket;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use crate::paths::{Output, Paths};

/// What each UDP socket asks of the kernel, in each direction.
const SOCKET_BYTES: usize = 2 << 20;
/// Between looks at the timers, while there is a peer.
pub(crate) const TICK: Duration = Duration::from_millis(50);

reasons! {
    /// Why the client dropped a datagram.
    pub(crate) enum Loss {
        Disconnected = "disconnected",
        Stale = "stale",
        ReceiveQueueFull = "receive_queue_full",
        ControlQueueFull = "control_queue_full",
    }
}

pub(crate) fn packet_frame(to: &NodeKey, packet: &[u8]) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEADER_LEN + KEY_LEN + packet.len());
    put_frame(&mut frame, kind::SEND_PACKET, [to.as_bytes(), packet]);
    frame
}

pub(crate) struct Shared {
    pub sockets: Sockets,
    paths: Mutex<Paths>,
    control: mpsc::Sender<Vec<u8>>,
    started: Instant,
    first_peer: Notify,
    losses: Tally<Loss>,
}

impl Shared {
    pub fn new(paths: Paths, sockets: Sockets, control: mpsc::Sender<Vec<u8>>) -> Self {
        Self {
            sockets,
            paths: Mutex::new(paths),
            control,
            started: Instant::now(),
            first_peer: Notify::new(),
            losses: Tally::default(),
        }
    }

    pub fn now(&self) -> Moment {
        Moment::START + self.started.elapsed()
    }

    /// Runs `act`, and then sends the control packets that it queued.
    pub fn with_paths<T>(&self, act: impl FnOnce(&mut Paths, Moment) -> T) -> T {
        let mut paths = self.paths.lock();
        let was_idle = paths.is_idle();
        let outcome = act(&mut paths, self.now());
        if was_idle && !paths.is_idle() {
            self.first_peer.notify_one();
        }
        let output = paths.take_output();
        drop(paths);
        for message in output {
            match message {
                Output::Derp(to, packet) => self.send_control(packet_frame(&to, &packet)),
                Output::Udp(to, datagram) => self.sockets.send_probe(to, &datagram),
            }
        }
        outcome
    }

    /// Queues a frame ahead of the caller's.
    pub fn send_control(&self, frame: Vec<u8>) {
        if self.control.try_send(frame).is_err() {
            self.count(Loss::ControlQueueFull);
        }
    }

    /// Logs at each power of two.
    pub fn count(&self, loss: Loss) {
        self.losses.add(loss, 1);
        let total = self.losses.get(loss);
        if total.is_power_of_two() {
            tracing::debug!(reason = loss.label(), total, "datagrams dropped");
        }
    }

    /// Sets no timer while there is no peer.
    pub async fn run_timers(self: Arc<Self>) {
        loop {
            self.first_peer.notified().await;
            loop {
                sleep(TICK).await;
                self.with_paths(Paths::tick);
                if self.paths.lock().is_idle() {
                    break;
                }
            }
        }
    }
}

// One socket for each address family. Neither is tied to a local address, so both outlive a change of network.

/// For IPv4, and for IPv6.
#[derive(Default)]
pub(crate) struct Sockets([Option<Arc<UdpSocket>>; 2]);

impl Sockets {
    /// Goes without a family that the host lacks.
    pub fn open() -> Self {
        let opened = [Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()].map(bind);
        if let [Err(error), Err(_)] = &opened {
            tracing::warn!("using DERP alone, because no UDP socket opens: {error}");
        }
        Self(opened.map(|socket| socket.ok().map(Arc::new)))
    }

    pub fn each(&self) -> impl Iterator<Item = &Arc<UdpSocket>> {
        self.0.iter().flatten()
    }

    fn towards(&self, address: SocketAddr) -> io::Result<&UdpSocket> {
        self.0[usize::from(address.is_ipv6())].as_deref().ok_or(io::ErrorKind::NetworkUnreachable.into())
    }

    pub async fn send(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<usize> {
        self.towards(to)?.send_to(datagram, to).await
    }

    pub fn try_send(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<usize> {
        self.towards(to)?.try_send_to(datagram, to)
    }

    /// For binds and probes, which are repeated anyway.
    pub fn send_probe(&self, to: SocketAddr, datagram: &[u8]) {
        if let Err(error) = self.try_send(to, datagram) {
            tracing::trace!(%to, %error, "a probe was not sent");
        }
    }
}

fn bind(any: IpAddr) -> io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind((any, 0))?;
    socket.set_nonblocking(true)?;
    // If this fails the default sizes stay, which only drop more in a burst.
    let _ = SockRef::from(&socket).set_recv_buffer_size(SOCKET_BYTES);
    let _ = SockRef::from(&socket).set_send_buffer_size(SOCKET_BYTES);
    UdpSocket::from_std(socket)
}
