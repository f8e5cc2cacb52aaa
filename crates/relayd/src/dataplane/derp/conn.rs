//! The state of one logged-in connection on its shard, as derper's `sclient` is.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::derp::{IDLE_SWEEPS, LIGHT_FLOW_BYTES};
use relayd_derp::{
    Affinity, Backlog, Close, Discard, Holds, Lane, PacketCount, Parcel, SendQueue, Sender, Watcher,
    WebSocket,
};
use relayd_runtime::Stream;
use relayd_sessions::{Connection, Route};
use tokio::sync::OwnedSemaphorePermit;

use super::local::Local;
use super::mailbox::{Migrant, Signal};
use super::places::Claim;
use crate::base::budget::{Priority, Seat};

pub(super) struct Conn {
    pub connection: Arc<Connection>,
    pub stream: Stream,
    pub websocket: Option<Box<RefCell<WebSocket>>>,
    pub sender: RefCell<Sender>,
    pub queue: RefCell<SendQueue>,
    pub holds: RefCell<Holds>,
    pub reading: Cell<HalfRead>,
    pub writing: Cell<Option<Write>>,
    /// Its part of the shard's pinned bytes.
    pinned: Cell<usize>,
    /// Set from when it is given something to write until it has its turn, to what its queue holds.
    woken: Cell<Option<usize>>,
    pub held_until: Cell<Option<Moment>>,
    pub overflowing: Cell<bool>,
    /// Whether it is being closed to free its pinned bytes.
    evicted: Cell<bool>,
    /// The packets that it had moved at the last sweep, and for how many sweeps that has not changed.
    idle: Cell<(u64, u8)>,
    /// Set once a mesh peer has asked who is connected.
    pub watcher: OnceCell<Arc<Watcher>>,
    pub waker: RefCell<Waker>,
    pub affinity: RefCell<Affinity>,
    /// Whether it has been sent a packet since its last read.
    pub is_answered: Cell<bool>,
    /// From its first move on.
    pub claim: OnceCell<Claim>,
    seat: Option<Seat>,
}

/// The start of a record or a frame whose rest has not arrived.
#[derive(Clone, Copy, Default)]
pub(super) struct HalfRead {
    pub bytes: usize,
    pub since: Moment,
}

/// The write under way.
#[derive(Clone, Copy)]
pub(super) struct Write {
    pub load: PacketCount,
    pub bytes: usize,
    pub since: Moment,
    pub progressed: Moment,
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
            claim: OnceCell::new(),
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
            claim: self.claim.into_inner(),
            _turn: turn,
        }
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
        discards.add(Discard::ReceiverGone, self.writing.get().map_or(0, |write| write.load.packets.into()));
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

    /// The next held sender that may read again.
    #[inline]
    pub fn next_released(&self) -> Option<Route> {
        self.holds.borrow_mut().release(self.queue.borrow().bytes())
    }
}
