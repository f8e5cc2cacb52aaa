//! Joins the path logic to the clock, the sockets and the queues.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{io, iter};

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_dial::{Arrivals, TrainSocket};
use relayd_wire::derp::{MAX_PACKET_LEN, kind};
use relayd_wire::key::NodeKey;
use tokio::sync::Notify;
use tokio::task::yield_now;
use tokio::time::{Instant, sleep, timeout};

use crate::inbox::Inbox;
use crate::losses::{Loss, Losses};
use crate::outbox::{Outbox, Overflow};
use crate::paths::{Output, Paths, Relays, Route};
use crate::status::RelayStatus;

/// Between looks at the timers, while a peer is busy and while none is.
pub(crate) const TICK: Duration = relayd_steering::LOOK;
const IDLE_TICK: Duration = Duration::from_secs(30);
/// The pause after a failed read from a UDP socket.
const READ_ERROR_PAUSE: Duration = Duration::from_millis(10);
/// Starts each packet of a secure connection.
pub(crate) const STREAM_MARK: &[u8] = b"\xffrelaydQ";

pub(crate) struct Link {
    pub outbox: Outbox,
    pub status: Mutex<RelayStatus>,
}

pub(crate) struct Shared {
    /// One for each relay.
    pub links: Vec<Link>,
    pub inbox: Arc<Inbox>,
    /// Set once the caller uses secure connections. Until then, every payload is the caller's.
    pub stream_inbox: OnceLock<Inbox>,
    pub losses: Arc<Losses>,
    /// For IPv4 and for IPv6. Neither is tied to a local address, so both outlive a change of network.
    pub sockets: [Option<TrainSocket>; 2],
    paths: Mutex<Paths>,
    started: Instant,
    woken: Notify,
}

/// Goes without a family that the host lacks.
pub(crate) fn open_sockets() -> [Option<TrainSocket>; 2] {
    let opened =
        [(Ipv4Addr::UNSPECIFIED, 0).into(), (Ipv6Addr::UNSPECIFIED, 0).into()].map(TrainSocket::bind);
    if let [Err(error), Err(_)] = &opened {
        tracing::warn!("using DERP alone, because no UDP socket opens: {error}");
    }
    opened.map(Result::ok)
}

impl Shared {
    pub fn new(paths: Paths, sockets: [Option<TrainSocket>; 2], urls: impl Iterator<Item = String>) -> Self {
        let losses = Arc::<Losses>::default();
        let link = |url| Link {
            outbox: Outbox::new(losses.clone()),
            status: Mutex::new(RelayStatus { url, ..RelayStatus::default() }),
        };
        Self {
            links: urls.map(link).collect(),
            inbox: Arc::default(),
            stream_inbox: OnceLock::new(),
            losses,
            sockets,
            paths: Mutex::new(paths),
            started: Instant::now(),
            woken: Notify::new(),
        }
    }

    pub fn now(&self) -> Moment {
        Moment::START + self.started.elapsed()
    }

    /// Runs `act`, and then sends the control packets that it queued.
    pub fn with_paths<T>(&self, act: impl FnOnce(&mut Paths, Moment) -> T) -> T {
        let mut paths = self.paths.lock();
        let now = self.now();
        let was_busy = paths.is_busy(now);
        let outcome = act(&mut paths, now);
        if !was_busy && paths.is_busy(now) {
            self.woken.notify_one();
        }
        let output = paths.take_output();
        drop(paths);
        for message in output {
            match message {
                Output::Derp(relays, to, packet) => {
                    for outbox in self.outboxes(relays) {
                        outbox.push_control(kind::SEND_PACKET, [to.as_bytes(), &packet]);
                    }
                }
                // Binds and probes are repeated anyway.
                Output::Udp(to, datagram) => {
                    drop(self.socket(to).map(|socket| socket.try_send(to, &datagram)))
                }
            }
        }
        outcome
    }

    pub async fn run_timers(&self) {
        loop {
            if self.with_paths(|paths, now| paths.tick(now)) {
                sleep(TICK).await;
            } else {
                let _ = timeout(IDLE_TICK, self.woken.notified()).await;
            }
        }
    }

    fn socket(&self, to: SocketAddr) -> Option<&TrainSocket> {
        self.sockets[usize::from(to.is_ipv6())].as_ref()
    }

    fn outboxes(&self, relays: Relays) -> impl Iterator<Item = &Outbox> {
        let links = self.links.iter().enumerate();
        links.filter(move |&(relay, _)| relays.has(relay)).map(|(_, link)| &link.outbox)
    }

    fn route(&self, to: NodeKey, payload: &[u8]) -> Route {
        self.with_paths(|paths, now| paths.route(to, payload.len(), now))
    }

    // Sending. What a UDP socket refuses for any reason but room goes by DERP.

    pub async fn send(&self, to: NodeKey, payload: &[u8]) {
        let Route { udp, relays } = self.route(to, payload);
        if let Some(addr) = udp
            && let Some(socket) = self.socket(addr.address)
            && socket.send(addr.address, &addr.header(), payload).await.is_ok()
        {
            return;
        }
        // One relay that has stalled must not hold up the others.
        if !self.try_queue(relays, to, payload, Overflow::Waits)
            && let Some(outbox) = self.outboxes(relays).next()
        {
            outbox.push(&to, payload, || self.now()).await;
        }
    }

    /// Returns how many found no room.
    pub fn try_send_all<'a>(
        &self,
        to: NodeKey,
        payloads: impl Iterator<Item = &'a [u8]>,
        overflow: Overflow,
    ) -> u64 {
        let fits = |payload: &&[u8]| {
            let fits = payload.len() <= MAX_PACKET_LEN;
            if !fits {
                self.losses.add(Loss::TooLarge, Some(to), 1);
            }
            fits
        };
        let mut routed = payloads.filter(fits).map(|payload| (self.route(to, payload), payload)).peekable();
        let mut refused = 0;
        while let Some(&(route, _)) = routed.peek() {
            let run = iter::from_fn(|| Some(routed.next_if(|(next, _)| *next == route)?.1));
            let queue = |payload: &[u8]| self.try_queue(route.relays, to, payload, overflow);
            match route.udp.and_then(|addr| Some((addr, self.socket(addr.address)?))) {
                Some((addr, socket)) => {
                    socket.try_send_all(addr.address, &addr.header(), run, |error, payload| {
                        refused += u64::from(error.kind() == io::ErrorKind::WouldBlock || !queue(payload));
                    })
                }
                None => refused += run.filter(|payload| !queue(payload)).count() as u64,
            }
        }
        refused
    }

    fn try_queue(&self, relays: Relays, to: NodeKey, payload: &[u8], overflow: Overflow) -> bool {
        let now = self.now();
        self.outboxes(relays).filter(|outbox| outbox.try_push(&to, payload, overflow, now)).count() > 0
    }

    // Receiving.

    /// Where a payload belongs, and what goes there.
    pub fn inbox_for<'p>(&self, payload: &'p [u8]) -> (&Inbox, &'p [u8]) {
        self.stream_inbox.get().zip(payload.strip_prefix(STREAM_MARK)).unwrap_or((&self.inbox, payload))
    }

    /// Reads a UDP socket. It never waits for the caller, because probes come on the same socket.
    pub async fn receive(self: Arc<Self>, family: usize) {
        let Some(socket) = &self.sockets[family] else { return };
        let mut arrivals = Arrivals::default();
        loop {
            // Some systems report an ICMP error for an earlier datagram here.
            if socket.readable().await.and_then(|()| socket.try_receive(&mut arrivals)).is_err() {
                sleep(READ_ERROR_PAUSE).await;
                continue;
            }
            for (source, datagram) in arrivals.iter() {
                let source = SocketAddr::new(source.ip().to_canonical(), source.port());
                if let Some((from, payload)) =
                    self.with_paths(|paths, now| paths.on_udp(source, datagram, now))
                    && let (inbox, payload) = self.inbox_for(payload)
                    && !inbox.try_push(from, payload)
                {
                    self.losses.add(Loss::ReceiveQueueFull, Some(from), 1);
                }
            }
            // One read can fill half the inbox.
            yield_now().await;
        }
    }
}
