//! One logged-in connection on its shard, as derper's `sclient` is. Only this file changes its fields.
//!
//! Its one task does two things by turns. [`Conn::read`] takes bytes from the socket, routes every packet in them, and hands
//! the parcels to their receivers. [`Conn::write`] takes what waits in its own queue, encrypts it, and writes it.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::convert::Infallible;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::ops::Deref;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};
use std::time::Duration;

use relayd_common::{Moment, Pool};
use relayd_derp::{
    Affinity, Backlog, Close, Command, Discard, Holds, LIGHT_FLOW_BYTES, Lane, MIN_BURST_BYTES, MOVE_WINDOW,
    Moderation, Move, PacketCount, Parcel, SendQueue, Sender, Turn, Wakeup, Watcher, WebSocket,
};
use relayd_runtime::{ReadError, Reader, Received, Stream};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{Connection, Protocol, Route};
use tokio::sync::OwnedSemaphorePermit;

use super::local::{Local, Parking, Transit};
use super::mailbox::{Migrant, Placement, Signal};
use crate::base::budget::{Priority, Seat};

/// Sweeps without a packet, after which a client gives back what it kept to be quicker.
const IDLE_SWEEPS: u8 = 2;
/// A client whose last read made no more parcels than this is light, and is the last that its shard stops reading.
const LIGHT_READ_PARCELS: usize = 8;
/// The pause after each full read from a sender whose packets are overflowing a queue. It leaves that sender
/// about 250 Mbit/s, and the shard's time to those whose packets arrive.
const OVERFLOW_PAUSE: Duration = Duration::from_millis(1);
/// A client that accepts nothing for this long is no use to the bridge.
const STALL: Duration = Duration::from_secs(2);
/// A WebSocket's closing handshake.
const WEBSOCKET_CLOSE: Duration = Duration::from_secs(1);

/// What a connection asks of its shard: the way to the shard's other connections.
pub(super) trait Neighbours: Deref<Target = Local> {
    /// Delivers the outbox. Parcels for a shard that is behind, or for a connection that is moving, join `transit`.
    fn dispatch(&self, transit: &mut Transit, now: Moment);

    /// Delivers `transit`. If this is cancelled, that still holds every parcel that has not gone.
    async fn forward(&self, transit: &mut Transit);

    /// Brings the shard back within its budget. Call it after its queues or its pinned bytes have grown.
    fn relieve(&self, now: Moment);

    fn signal(&self, route: Route, signal: Signal);
}

pub(super) struct Conn {
    pub connection: Arc<Connection>,
    stream: Stream,
    websocket: Option<Box<RefCell<WebSocket>>>,
    sender: RefCell<Sender>,
    queue: RefCell<SendQueue>,
    holds: RefCell<Holds>,
    reading: Cell<HalfRead>,
    writing: Cell<Option<Write>>,
    /// Its part of the shard's pinned bytes.
    pinned: Cell<usize>,
    /// Set from when it is given something to write until it has its turn, to what its queue holds.
    woken: Cell<Option<usize>>,
    held_until: Cell<Option<Moment>>,
    overflowing: Cell<bool>,
    /// Whether it is being closed to free its pinned bytes.
    evicted: Cell<bool>,
    /// The packets that it had moved at the last sweep, and for how many sweeps that has not changed.
    idle: Cell<(u64, u8)>,
    /// Set once a mesh peer has asked who is connected.
    watcher: OnceCell<Arc<Watcher>>,
    waker: RefCell<Waker>,
    affinity: RefCell<Affinity>,
    /// Whether it has been sent a packet since its last read.
    is_answered: Cell<bool>,
    /// From its first move on.
    placement: OnceCell<Placement>,
    seat: Option<Seat>,
}

/// The start of a record or a frame whose rest has not arrived.
#[derive(Clone, Copy, Default)]
struct HalfRead {
    bytes: usize,
    since: Moment,
}

/// The write under way.
#[derive(Clone, Copy)]
struct Write {
    load: PacketCount,
    bytes: usize,
    since: Moment,
    progressed: Moment,
}

impl Conn {
    pub fn new(
        connection: Arc<Connection>,
        stream: Stream,
        websocket: Option<WebSocket>,
        seat: Option<Seat>,
    ) -> Self {
        Self {
            sender: RefCell::new(Sender::new(connection.clone())),
            connection,
            stream,
            websocket: websocket.map(|websocket| Box::new(RefCell::new(websocket))),
            queue: RefCell::default(),
            holds: RefCell::default(),
            reading: Cell::default(),
            writing: Cell::default(),
            pinned: Cell::default(),
            woken: Cell::default(),
            held_until: Cell::default(),
            overflowing: Cell::default(),
            evicted: Cell::default(),
            idle: Cell::default(),
            watcher: OnceCell::new(),
            waker: RefCell::new(Waker::noop().clone()),
            affinity: RefCell::default(),
            is_answered: Cell::default(),
            placement: OnceCell::new(),
            seat,
        }
    }

    /// Takes it off this shard's accounts. Senders that it held go on at their deadline.
    pub fn depart(self, socket: socket2::Socket, shard: &Local, turn: OwnedSemaphorePermit) -> Migrant {
        self.set_woken(None, shard);
        shard.pressure.replace_pinned(self.pinned.take(), 0);
        self.queue().leave(&mut shard.memory.borrow_mut());
        Migrant {
            connection: self.connection,
            stream: self.stream.depart(socket),
            websocket: self.websocket.map(|websocket| websocket.into_inner()),
            sender: self.sender.into_inner(),
            queue: self.queue.into_inner(),
            affinity: self.affinity.into_inner(),
            seat: self.seat,
            placement: self.placement.into_inner(),
            _turn: turn,
        }
    }

    /// The other end of a move. Without a `slot`, or if its socket is refused, it leaves the table and is returned.
    pub fn arrive(migrant: Migrant, slot: Option<usize>, shard: &Local) -> Result<Self, Arc<Connection>> {
        let Migrant {
            connection,
            stream,
            websocket,
            mut sender,
            mut queue,
            affinity,
            seat,
            placement,
            _turn,
        } = migrant;
        let Some((stream, slot)) = Stream::arrive(stream, &shard.buffers).ok().zip(slot) else {
            queue.abandon(&mut shard.memory.borrow_mut(), &shard.counters().discards);
            sender.leave(&shard.derp.core.table, &mut shard.outbox.borrow_mut());
            return Err(connection);
        };
        queue.shrink(&mut shard.memory.borrow_mut());
        let conn = Self {
            sender: sender.into(),
            queue: queue.into(),
            affinity: affinity.into(),
            placement: placement.map_or_else(OnceCell::new, OnceCell::from),
            ..Self::new(connection, stream, websocket, seat)
        };
        // Parcels that follow at once wait in this shard's inbox until the caller has put it in its slot.
        conn.settle(shard, slot);
        Ok(conn)
    }

    /// Makes parcels for it wait with their senders, until it settles.
    pub fn begin_move(&self) {
        self.placement.get().inspect(|placement| placement.set_moving());
    }

    pub fn settle(&self, shard: &Local, slot: usize) {
        self.placement.get().inspect(|placement| placement.settle(shard.index, slot));
    }

    pub fn is_closing(&self) -> bool {
        self.connection.close_request::<Close>().is_some()
    }

    #[inline]
    pub fn wake(&self) {
        self.waker.borrow().wake_by_ref();
    }

    pub fn close(&self, reason: Close) {
        self.connection.request_close(reason);
        self.wake();
    }

    pub fn signal(&self, signal: Signal) {
        match signal {
            Signal::Hold(until) => self.held_until.set(Some(until)),
            Signal::Overflowing => self.overflowing.set(true),
            Signal::Release if self.held_until.take().is_none() => {}
            Signal::Release | Signal::Wake => self.wake(),
        }
    }

    pub fn queue(&self) -> RefMut<'_, SendQueue> {
        self.queue.borrow_mut()
    }

    /// Queues a parcel for this client. Returns what its sender should be told, if anything.
    #[inline]
    pub fn enqueue(&self, parcel: Parcel, shard: &Local, now: Moment) -> Option<Signal> {
        let Parcel { from, lane, .. } = parcel;
        self.is_answered.set(true);
        let mut queue = self.queue.borrow_mut();
        let is_first = queue.is_empty() && self.writing.get().is_none();
        let Backlog { its_bytes, overflowed } =
            queue.push(parcel, &mut shard.memory.borrow_mut(), &shard.counters().discards, now);
        let queued = queue.bytes();
        drop(queue);
        if is_first {
            self.wake();
        }
        if is_first || self.woken.get().is_some() {
            self.set_woken(Some(queued), shard);
        }
        if lane == Lane::Control {
            self.count_pinned(shard);
        }
        let hold = self.holds.borrow_mut().hold(from, its_bytes, queued, now).map(Signal::Hold);
        hold.or((overflowed && its_bytes * 2 >= queued).then_some(Signal::Overflowing))
    }

    #[inline]
    pub fn set_woken(&self, queued: Option<usize>, shard: &Local) {
        shard.pressure.replace_woken(self.woken.replace(queued), queued);
    }

    /// Call it whenever what is half read, half written or in the control lane has changed.
    #[inline]
    pub fn count_pinned(&self, shard: &Local) {
        let writing = self.writing.get().map_or(0, |write| write.bytes);
        let pinned = self.reading.get().bytes + writing + self.queue.borrow().control_bytes();
        shard.pressure.replace_pinned(self.pinned.replace(pinned), pinned);
    }

    pub fn pinned(&self) -> usize {
        self.pinned.get()
    }

    /// Its pinned bytes times how long they have been pinned. A busy client pins much, but only for a moment.
    pub fn burden(&self, now: Moment) -> u128 {
        let weigh = |bytes: usize, since: Moment| bytes as u128 * (now.since(since).as_millis() + 1);
        let reading = self.reading.get();
        let writing_since = self.writing.get().map_or(now, |write| write.since);
        weigh(reading.bytes, reading.since) + weigh(self.pinned.get() - reading.bytes, writing_since)
    }

    /// The lowest is evicted first. A stranger that pins no more than a packet is as harmless as a member.
    pub fn rank(&self) -> Priority {
        match self.seat.as_ref().map_or(Priority::MeshPeer, |seat| seat.priority) {
            Priority::Stranger if self.pinned.get() <= LIGHT_FLOW_BYTES => Priority::Member,
            priority => priority,
        }
    }

    pub fn evict(&self) {
        self.evicted.set(true);
        self.close(Close::MemoryBudget);
    }

    /// Does for a client that is not reading what its next write would have done, and shrinks an idle one.
    pub fn sweep(&self, shard: &Local, now: Moment) {
        let stalled = self.writing.get().map_or(Duration::ZERO, |write| now.since(write.progressed));
        if self.writing.get().is_some() {
            self.queue().drop_stale(&mut shard.memory.borrow_mut(), &shard.counters().discards, now);
        }
        if shard.derp.timeouts.is_stalled(stalled, self.connection.is_mesh()) {
            self.close(Close::WriteStalled);
        } else if self.stream.sweep(stalled) && !self.connection.is_mesh() {
            self.close(Close::MemoryBudget);
        }
        let packets = self.connection.received.packets.get() + self.connection.sent.packets.get();
        let (before, sweeps) = self.idle.get();
        let sweeps = if packets == before { sweeps.saturating_add(1) } else { 0 };
        self.idle.set((packets, sweeps));
        if sweeps == IDLE_SWEEPS {
            self.shrink(shard);
        }
        let tcp = self.connection.tcp.load();
        if sweeps == 0 || tcp.segments == 0 || tcp.has_unacknowledged || tcp.is_stalled || !stalled.is_zero()
        {
            self.measure_link(stalled);
        }
    }

    /// `stalled` is how long the client has accepted nothing.
    fn measure_link(&self, stalled: Duration) {
        let Some(mut tcp) = self.stream.tcp_info() else { return };
        tcp.is_stalled |= stalled > STALL;
        self.queue().round_trip_micros = tcp.round_trip_micros;
        self.connection.tcp.store(tcp.after(self.connection.tcp.load()));
    }

    /// Gives back what it keeps only to be quicker, and lets go of peers that have left.
    pub fn shrink(&self, shard: &Local) {
        self.sender.borrow_mut().shrink(&shard.derp.core.table);
        self.queue().shrink(&mut shard.memory.borrow_mut());
        self.holds.borrow_mut().shrink();
    }

    /// Takes it out of the table. The shard's outbox then holds the news for its peers.
    pub fn leave(&self, shard: &Local) {
        self.sender.borrow_mut().leave(&shard.derp.core.table, &mut shard.outbox.borrow_mut());
    }

    /// Counts what will never be written.
    pub fn abandon(&self, shard: &Local) {
        self.set_woken(None, shard);
        let discards = &shard.counters().discards;
        discards.add(
            Discard::ReceiverGone,
            self.writing.get().map(|write| write.load).unwrap_or_default(),
            false,
        );
        self.queue().abandon(&mut shard.memory.borrow_mut(), discards);
        self.sender.borrow_mut().abandon();
        shard.pressure.replace_pinned(self.pinned.take(), 0);
        if self.evicted.get() {
            shard.pressure.note_evicted();
        }
        if self.watcher.get().is_some() {
            shard.derp.unwatch(self.connection.route);
        }
    }

    /// Lets the senders that wait for it go, if its queue has become short enough.
    #[inline]
    pub fn release_senders(&self, shard: &impl Neighbours) {
        let next = || self.holds.borrow_mut().release(self.queue.borrow().bytes());
        while let Some(sender) = next() {
            shard.signal(sender, Signal::Release);
        }
    }
}

// The half of a connection's task that reads and routes.

impl Conn {
    /// Serves the connection until it ends, or should move. `transit` holds its parcels for shards that are behind.
    pub async fn run(
        &self,
        shard: &impl Neighbours,
        early_data: Vec<u8>,
        transit: &mut Transit,
    ) -> Result<Departure, Close> {
        poll_fn(|cx| Poll::Ready(self.waker.replace(cx.waker().clone()))).await;
        let mut writing = pin!(self.write(shard));
        let mut reading = pin!(self.read(shard, early_data, transit));
        let outcome = poll_fn(|cx| {
            if let Some(reason) = self.connection.close_request() {
                return Poll::Ready(Err(reason));
            }
            // Writing first frees memory before reading takes more.
            match writing.as_mut().poll(cx) {
                Poll::Pending => reading.as_mut().poll(cx),
                Poll::Ready(Err(reason)) => Poll::Ready(Err(reason)),
            }
        })
        .await;
        if shard.draining.get() { Err(Close::Shutdown) } else { outcome }
    }

    /// Goes on until the connection ends, or should move.
    async fn read(
        &self,
        shard: &impl Neighbours,
        early_data: Vec<u8>,
        transit: &mut Transit,
    ) -> Result<Departure, Close> {
        let mut reader = self.stream.reader();
        let mut read_at = shard.derp.core.clock.now();
        let mut pause = self.take_turn(shard, transit, read_at, move |feed| {
            feed(&early_data);
            Ok(())
        })?;
        let mut parking = Parking::default();
        let mut moderation = Moderation::new(shard.derp.batch_delay);
        let mut gather_for = None;
        // Each wait below pushes back on the sender through TCP, which costs it no packet. They are boxed, since an idle
        // connection should not pay for their state.
        loop {
            // Its earlier parcels go first, or packets would overtake each other.
            if !transit.is_empty() {
                Box::pin(shard.forward(transit)).await;
            }
            if let Some(pause) = pause {
                Box::pin(wait_off_overdraft(shard, &self.connection, pause)).await;
            }
            if self.overflowing.take() && reader.is_behind() {
                self.held_until.set(Some(shard.derp.core.clock.now() + OVERFLOW_PAUSE));
            }
            if let Some(until) = self.held_until.get() {
                Box::pin(self.wait_for_release(shard, until)).await;
            }
            if self.affinity.borrow().is_due(read_at)
                && let Some(departure) = self.consider_moving(shard, read_at)
            {
                return Ok(departure);
            }
            // Only a busy connection waits for its packets to gather. Any other wakes the shard at once.
            let received = match shard.alarm.as_ref().zip(gather_for).filter(|_| reader.may_gather()) {
                Some((alarm, most)) => {
                    shard.counters().batch_pauses.add(1);
                    let wait = async {
                        alarm.wait(most, read_at).await;
                        poll_fn(|cx| shard.pressure.poll_may_read(&mut parking, cx)).await;
                    };
                    Box::pin(reader.gather(&shard.buffers, wait)).await
                }
                None => read_when_allowed(&mut reader, shard, &mut parking).await.map(Some),
            };
            read_at = shard.derp.core.clock.now();
            let before = self.connection.received.packets.get();
            pause = match received.map_err(close_reason)? {
                Some(received) => {
                    self.take_turn(shard, transit, read_at, |feed| self.unwrap(received, feed))?
                }
                None => None,
            };
            let packets = (self.connection.received.packets.get() - before) as u32;
            let is_streamed = !self.is_answered.take() || packets > 1;
            let wakeup = Wakeup { packets, streamed: if is_streamed { packets } else { 0 } };
            gather_for = moderation.pause_after(wakeup, read_at);
            parking.is_light = shard.last_parcels.get() <= LIGHT_READ_PARCELS;
        }
    }

    async fn wait_for_release(&self, shard: &Local, until: Moment) {
        let released =
            poll_fn(|_| if self.held_until.get().is_none() { Poll::Ready(()) } else { Poll::Pending });
        let _ = tokio::time::timeout_at(shard.derp.core.clock.instant(until), released).await;
        self.held_until.set(None);
    }

    /// Feeds the DERP bytes of one read, without their TLS records and WebSocket frames.
    #[inline]
    fn unwrap(&self, received: Received<'_>, feed: &mut dyn FnMut(&[u8])) -> Result<(), Close> {
        let Some(websocket) = &self.websocket else { return received.deliver(feed).map_err(close_reason) };
        let mut websocket = websocket.borrow_mut();
        let mut decoded = Ok(());
        let delivered =
            received.deliver(|frames| decoded = decoded.and_then(|()| websocket.decode(frames, &mut *feed)));
        if websocket.owes_pong() {
            self.wake();
        }
        decoded.and(delivered.map_err(close_reason))
    }

    /// Routes the bytes that `deliver` feeds it, and sends the parcels on their way. Returns how long a rate
    /// forbids the next read.
    #[inline]
    fn take_turn(
        &self,
        shard: &impl Neighbours,
        transit: &mut Transit,
        now: Moment,
        deliver: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Close>,
    ) -> Result<Option<Duration>, Close> {
        let counters = shard.counters();
        let mut sender = self.sender.borrow_mut();
        let outcome = {
            let mut outbox = shard.outbox.borrow_mut();
            let pool = &mut shard.memory.borrow_mut().pool;
            let mut turn = Turn { table: &shard.derp.core.table, counters, outbox: &mut outbox, now };
            if let Some(limiter) = shard.derp.metering.limiter.if_on()
                && !self.connection.flags.internal
            {
                feed_within_limits(limiter, &self.connection, &mut sender, &mut turn, pool, deliver)
            } else {
                let mut routed = Ok(());
                let mut read = 0;
                let delivered = deliver(&mut |bytes| {
                    read += bytes.len() as u64;
                    routed = routed.and_then(|()| sender.feed(bytes, &mut turn, pool));
                });
                count(&self.connection, read);
                routed.and(delivered).map(|()| None)
            }
        };
        let packets = sender.end_turn(counters);
        let before = self.reading.get();
        let since = if packets == 0 && before.bytes > 0 { before.since } else { now };
        self.reading.set(HalfRead { bytes: sender.buffered() + self.stream.buffered(), since });
        drop(sender);
        self.count_pinned(shard);

        if packets > 0 {
            self.vote(shard);
        }
        // A read's packets leave together, so each receiver is woken, and written to, once for all of them.
        shard.last_parcels.set(shard.outbox.borrow().parcels.len());
        shard.dispatch(transit, now);
        shard.relieve(now);
        while let Some(command) = shard.outbox.borrow_mut().commands.pop() {
            self.obey(command, shard);
        }
        outcome
    }

    #[inline]
    fn vote(&self, shard: &Local) {
        let mut affinity = self.affinity.borrow_mut();
        for parcel in shard.outbox.borrow().parcels.iter().filter(|parcel| parcel.load.packets > 0) {
            let its_shard = shard.derp.places.of(parcel.to).shard;
            affinity.vote(its_shard, parcel.load.packets);
            self.connection.set_last_peer(parcel.to);
        }
    }

    #[cold]
    fn obey(&self, command: Command, shard: &Local) {
        let derp = &shard.derp;
        match command {
            Command::Contested => derp.tell_duplicates(&self.connection.account),
            Command::Watch => {
                self.watcher.get_or_init(|| derp.watch(&self.connection));
                self.wake();
            }
            Command::ClosePeer(key) => drop(derp.close_key(&key, Close::ClosedByMeshPeer)),
            Command::ReturnPong(pong) => {
                if let Err(lost) = derp.pongs.try_send(pong) {
                    shard.counters().discards.add_packet(Discard::QueueFull, &lost.into_inner().packet);
                }
            }
        }
    }
}

#[inline]
async fn read_when_allowed<'a>(
    reader: &mut Reader<'a>,
    shard: &'a Local,
    parking: &mut Parking,
) -> Result<Received<'a>, ReadError> {
    let mut read = pin!(reader.read(&shard.buffers));
    // Asked at every poll, since a read may have waited long before its bytes come.
    poll_fn(|cx| match shard.pressure.poll_may_read(parking, cx) {
        Poll::Ready(()) => read.as_mut().poll(cx),
        Poll::Pending => Poll::Pending,
    })
    .await
}

fn close_reason(error: ReadError) -> Close {
    match error {
        ReadError::Closed => Close::ClientClosed,
        ReadError::Socket(error) if error.kind() == ErrorKind::ConnectionReset => Close::ClientClosed,
        ReadError::Socket(_) => Close::ReadFailed,
        ReadError::Tls(_) => Close::TlsFailed,
        ReadError::Rekey => Close::TlsRekeyUnsupported,
    }
}

// The half of a connection's task that writes.

impl Conn {
    async fn write(&self, shard: &impl Neighbours) -> Result<Infallible, Close> {
        let counters = shard.counters();
        let mut batch = Vec::new();
        loop {
            let has_work = poll_fn(|_| match (self.has_work(shard), shard.draining.get()) {
                (false, false) => {
                    // What it was woken for may have been dropped meanwhile.
                    self.set_woken(None, shard);
                    Poll::Pending
                }
                (has_work, _) => Poll::Ready(has_work),
            });
            if !has_work.await {
                // Closing now could reset the connection and lose its last packets, so the reader ends it.
                Box::pin(self.finish(shard, Close::Shutdown)).await.map_err(|_| Close::WriteFailed)?;
                return std::future::pending().await;
            }
            let mut write = self.begin_write(shard, &mut batch)?;
            let mut written = 0;
            while !batch.is_empty() {
                let others = shard.pressure.woken_writers();
                let bytes = self.stream.write(&mut batch, others).await.map_err(write_failure)?;
                self.stream.advance(&mut batch, bytes, &mut shard.memory.borrow_mut().pool, &shard.buffers);
                written += bytes;
                write.progressed = shard.derp.core.clock.now();
                self.holds.borrow_mut().note_written(bytes, write.progressed);
                self.writing.set(Some(write));
            }
            self.writing.set(None);
            self.count_pinned(shard);
            let burst = &mut self.queue().burst;
            if burst.note_write(written, write.progressed.since(write.since)) {
                self.stream.limit_unsent(burst.limit());
            }
            let total = if self.connection.is_mesh() { &counters.sent_in_mesh } else { &counters.sent };
            for volume in [&self.connection.sent, total] {
                volume.add(write.load.packets.into(), write.load.bytes.into());
            }
        }
    }

    /// Tops the queue up with news for a watcher, and says whether there is anything to write.
    #[inline]
    fn has_work(&self, shard: &Local) -> bool {
        if let Some(watcher) = self.watcher.get()
            && let frames = watcher.next_frames(&shard.derp.core.table)
            && !frames.is_empty()
        {
            self.enqueue(Parcel::control(self.connection.route, frames), shard, shard.derp.core.clock.now());
        }
        !self.queue.borrow().is_empty() || self.websocket.as_ref().is_some_and(|ws| ws.borrow().owes_pong())
    }

    /// Moves what is next in the queue into `batch`, ready for the socket.
    #[inline]
    fn begin_write(&self, shard: &impl Neighbours, batch: &mut Vec<Vec<u8>>) -> Result<Write, Close> {
        let now = shard.derp.core.clock.now();
        let mut memory = shard.memory.borrow_mut();
        // What stays in the queue can be dropped, so that memory never has to be won back by a close.
        let most = if shard.pressure.is_filling() { MIN_BURST_BYTES } else { usize::MAX };
        let load = self.queue().take_up_to(most, batch, &mut memory, &shard.counters().discards, now);
        if let Some(websocket) = &self.websocket {
            websocket.borrow_mut().encode(batch, &mut memory.pool);
        }
        // Encrypted only now: until here a packet could still be dropped or overtaken without tearing the TLS stream.
        let sealed = self.stream.seal(batch, &mut memory.pool, &shard.buffers);
        drop(memory);
        if shard.pressure.is_filling() {
            // The write may wait long, and should not pin a whole pooled buffer meanwhile.
            for buffer in batch.iter_mut().filter(|buffer| buffer.len() < buffer.capacity() / 2) {
                buffer.shrink_to_fit();
            }
        }
        let write = Write { load, bytes: batch.iter().map(Vec::capacity).sum(), since: now, progressed: now };
        self.writing.set(Some(write));
        self.set_woken(None, shard);
        self.count_pinned(shard);
        self.release_senders(shard);
        shard.relieve(now);
        sealed.map(|()| write).map_err(|_| Close::TlsFailed)
    }

    /// Ends the writing half in good order.
    async fn finish(&self, shard: &Local, reason: Close) -> io::Result<()> {
        if self.websocket.is_some() {
            let mut batch = vec![WebSocket::close_frame(reason)];
            self.stream.seal(&mut batch, &mut shard.memory.borrow_mut().pool, &shard.buffers)?;
            while !batch.is_empty() {
                let bytes = self.stream.write(&mut batch, 0).await?;
                self.stream.advance(&mut batch, bytes, &mut shard.memory.borrow_mut().pool, &shard.buffers);
            }
        }
        self.stream.finish().await
    }

    /// Whether a connection that has ended can still be sent a WebSocket's close frame.
    pub fn owes_close_frame(&self, reason: Close) -> bool {
        let is_at_boundary = self.writing.get().is_none();
        self.websocket.is_some() && is_at_boundary && !matches!(reason, Close::Shutdown | Close::MemoryBudget)
    }

    /// Then reads on for a moment: closing with bytes unread would reset the connection, and lose the frame.
    pub async fn send_close_frame(&self, shard: &Local, reason: Close) {
        let closing = async {
            let mut reader = self.stream.reader();
            if self.finish(shard, reason).await.is_ok() {
                while reader.read(&shard.buffers).await.is_ok() {}
            }
        };
        let _ = tokio::time::timeout(WEBSOCKET_CLOSE, closing).await;
    }
}

fn write_failure(error: io::Error) -> Close {
    if error.kind() == ErrorKind::Unsupported { Close::TlsRekeyUnsupported } else { Close::WriteFailed }
}

// What a sender has used, and its turn while some limit on bytes is set.

#[inline]
fn count(connection: &Connection, bytes: u64) {
    if !connection.flags.own {
        connection.account.count(if connection.is_mesh() { Protocol::Mesh } else { Protocol::Derp }, bytes);
    }
}

/// Routes what `deliver` feeds it, and charges for it. Returns how long to read no more.
#[inline(never)]
fn feed_within_limits(
    limiter: &Limiter,
    connection: &Connection,
    sender: &mut Sender,
    turn: &mut Turn<'_>,
    pool: &mut Pool,
    deliver: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Close>,
) -> Result<Option<Duration>, Close> {
    let account = &connection.account;
    let is_mesh = connection.is_mesh();
    let now = turn.now;
    let over_quota =
        if is_mesh { limiter.is_relay_over_quota() } else { limiter.is_over_quota(account, now) };
    let trickle = |packet: &[u8]| {
        let passes = if is_mesh {
            limiter.trickle_from_mesh(packet, now)
        } else {
            limiter.trickle(account, packet, now)
        };
        count(connection, if passes { packet.len() as u64 } else { 0 });
        passes
    };
    let mut bytes = 0;
    let mut routed = Ok(());
    let delivered = deliver(&mut |plaintext| {
        bytes += plaintext.len() as u64;
        routed = routed.and_then(|()| match over_quota {
            false => sender.feed(plaintext, turn, pool),
            true => sender.feed_over_quota(plaintext, turn, pool, &trickle),
        });
    });
    // What is read only to be dropped takes from the rates, but not from the quota.
    count(connection, if over_quota { 0 } else { bytes });
    // The sender's own relay has applied the rates to what a mesh peer brings.
    let pause = if is_mesh { None } else { limiter.shape(account, bytes, now) };
    routed.and(delivered).map(|()| pause)
}

/// Waits until the key's overdraft is paid off. Unlike a hold, no receiver can end this.
async fn wait_off_overdraft(shard: &Local, connection: &Connection, first: Duration) {
    let derp = &shard.derp;
    let mut next = Some(first);
    derp.metering.pauses.add(1);
    while let Some(pause) = next.filter(|_| !shard.draining.get()) {
        tokio::time::sleep(pause).await;
        next = derp
            .metering
            .limiter
            .if_on()
            .and_then(|limiter| limiter.shape(&connection.account, 0, derp.core.clock.now()));
    }
}

// Deciding to move to the shard of its peer.

/// A move that has been decided.
pub(super) struct Departure {
    pub plan: Move,
    pub socket: socket2::Socket,
    /// One move at a time, or the two of a pair could swap shards.
    pub turn: OwnedSemaphorePermit,
}

impl Conn {
    /// Call it between two reads, when its window is due.
    #[cold]
    pub(super) fn consider_moving(&self, shard: &Local, now: Moment) -> Option<Departure> {
        let derp = &shard.derp;
        let connection = &self.connection;
        let mut affinity = self.affinity.borrow_mut();
        let loads: Vec<_> = derp.shards.iter().map(|handle| handle.load.load(Relaxed)).collect();
        let plan = affinity.judge(shard.index, connection.sent.packets.get(), &loads, now)?;
        if connection.is_mesh() || connection.flags.internal || self.writing.get().is_some() {
            return None;
        }
        // Votes from before a move may be for the shard that its peer has just left.
        let last_move = Moment::from_micros(derp.last_move_micros.load(Relaxed));
        let is_outdated =
            self.connection.last_peer().is_some_and(|peer| derp.places.shard_of(peer) != Some(plan.to));
        if is_outdated && now.since(last_move) < 2 * MOVE_WINDOW {
            return None;
        }
        let turn = derp.moving.clone().try_acquire_owned().ok()?;
        let socket = self.stream.prepare_move()?;
        if self.placement.get().is_none() {
            let _ = self.placement.set(derp.places.take_word(connection.route)?);
        }
        affinity.note_moved(now);
        derp.last_move_micros.store(now.as_micros(), Relaxed);
        Some(Departure { plan, socket, turn })
    }
}
