//! What the connections of one shard share.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use relayd_common::{BUFFER_SIZES, Charge, Pool};
use relayd_derp::{Counters, Outbox, Parcel, QueueMemory};
use relayd_runtime::{Alarm, Buffers};

use super::mailbox::{Places, ShardHandle};
use super::server::Derp;

/// Parcels that wait on one shard for room in another's inbox. Beyond it the shard reads only from light clients, and beyond twice that from nobody.
const TRANSIT_BYTES: usize = 256 << 10;
/// Packets for connections that are about to write. Beyond it the shard pauses its reading in the same way.
const UNWRITTEN_BYTES: usize = 4 << 20;

pub(super) struct Local {
    pub derp: Arc<Derp>,
    pub index: usize,
    pub memory: RefCell<QueueMemory>,
    pub outbox: RefCell<Outbox>,
    /// How many parcels the latest read made.
    pub last_parcels: Cell<usize>,
    pub buffers: Buffers,
    pub pressure: Pressure,
    /// What the queues and the rest held at the last sweep.
    published: RefCell<Charge>,
    /// Ends the pauses of busy connections. Without one they do not pause.
    pub alarm: Option<Alarm>,
    /// Set at shutdown: each connection writes what it has and then ends.
    pub draining: Cell<bool>,
}

impl Local {
    pub fn new(derp: Arc<Derp>, index: usize) -> Self {
        // Half is for packets that can be dropped, and half for bytes that only a close frees.
        let half = derp.shares.queues.limit() / derp.core.shards / 2;
        Self {
            memory: RefCell::new(QueueMemory::new(Pool::new(derp.reserve.clone()), half)),
            outbox: RefCell::default(),
            last_parcels: Cell::new(0),
            buffers: Buffers::new(derp.core.driver, derp.shares.budget.pool_bytes),
            pressure: Pressure::new(half, half),
            published: RefCell::new(derp.shares.queues.force(0)),
            alarm: Alarm::new().ok().filter(|_| !derp.batch_delay.is_zero()),
            draining: Cell::new(false),
            derp,
            index,
        }
    }

    #[inline]
    pub fn handle(&self) -> &ShardHandle {
        &self.derp.shards[self.index]
    }

    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.handle().counters
    }

    /// Frees what is only kept for reuse.
    pub fn release_buffers(&self) {
        self.memory.borrow_mut().release();
        self.buffers.release();
        self.outbox.take();
        self.publish_memory();
    }

    pub fn publish_memory(&self) {
        self.published.borrow_mut().resize(self.memory.borrow().used() + self.pressure.bytes());
    }
}

// What a shard holds besides its queues, and the pause in reading that keeps each kind within its bound.

/// What one place in an inbox may hold.
const BATCH_BYTES: usize = BUFFER_SIZES[1];

#[derive(Default)]
pub(super) struct Pressure {
    /// Bytes that only a close can free: half-read frames, half-written batches and control frames.
    pinned: Cell<usize>,
    pinned_limit: usize,
    /// Connections that are being closed for their pinned bytes.
    evicting: Cell<usize>,
    /// Parcels that wait for room in another shard's inbox.
    in_transit: Cell<usize>,
    /// Connections that have been given something to write and have not had their turn.
    woken_writers: Cell<usize>,
    /// What those hold. If all readers went first, they would fill the queues of receivers that keep up.
    unwritten: Cell<usize>,
    unwritten_limit: usize,
    /// Those that wait: the heavy, and the light.
    parked: [Parked; 2],
}

#[derive(Default)]
struct Parked {
    wakers: RefCell<Vec<Waker>>,
    /// Counts the times that they were let go, so that each parks once in between.
    round: Cell<u32>,
}

impl Parked {
    #[inline]
    fn wake_if(&self, may_go: impl FnOnce() -> bool) {
        if !self.wakers.borrow().is_empty() && may_go() {
            self.round.update(|round| round.wrapping_add(1));
            for waker in self.wakers.take() {
                waker.wake();
            }
        }
    }
}

/// One reader's standing among those that wait.
#[derive(Default)]
pub(super) struct Parking {
    /// The list and the round in which it last had to wait.
    round: Option<(bool, u32)>,
    /// Whether its last read was for few receivers. Each costs a write.
    pub is_light: bool,
}

impl Pressure {
    pub fn new(pinned_limit: usize, queue_limit: usize) -> Self {
        Self { pinned_limit, unwritten_limit: (queue_limit / 4).min(UNWRITTEN_BYTES), ..Self::default() }
    }

    /// Light readers have twice the room, so that they go on while a burst of others is worked off.
    #[inline]
    fn is_high(&self, is_light: bool) -> bool {
        let room = 1 + usize::from(is_light);
        self.pinned.get() > self.pinned_limit
            || self.in_transit.get() > room * TRANSIT_BYTES
            || self.unwritten.get() > room * self.unwritten_limit
    }

    /// Well below, so that all who wait are not woken for the sake of one read.
    fn is_low(&self) -> bool {
        self.pinned.get() <= self.pinned_limit
            && self.in_transit.get() <= TRANSIT_BYTES / 2
            && self.unwritten.get() <= self.unwritten_limit / 2
    }

    #[inline]
    pub fn poll_may_read(&self, reader: &mut Parking, cx: &Context<'_>) -> Poll<()> {
        if !self.is_high(reader.is_light) {
            return Poll::Ready(());
        }
        let parked = &self.parked[usize::from(reader.is_light)];
        let round = (reader.is_light, parked.round.get());
        if reader.round.replace(round) != Some(round) {
            parked.wakers.borrow_mut().push(cx.waker().clone());
        }
        Poll::Pending
    }

    #[inline]
    fn replace(&self, total: &Cell<usize>, before: usize, after: usize) {
        total.set(total.get() - before + after);
        if after < before {
            let [heavy, light] = &self.parked;
            light.wake_if(|| !self.is_high(true));
            heavy.wake_if(|| self.is_low());
        }
    }

    #[inline]
    pub fn replace_pinned(&self, before: usize, after: usize) {
        self.replace(&self.pinned, before, after);
    }

    #[inline]
    pub fn replace_woken(&self, before: Option<usize>, after: Option<usize>) {
        self.woken_writers
            .update(|count| count + usize::from(after.is_some()) - usize::from(before.is_some()));
        self.replace(&self.unwritten, before.unwrap_or(0), after.unwrap_or(0));
    }

    /// Whether writers should have their turn before more is queued.
    #[inline]
    pub fn are_writers_due(&self) -> bool {
        self.unwritten.get() > self.unwritten_limit
    }

    #[inline]
    pub fn woken_writers(&self) -> usize {
        self.woken_writers.get()
    }

    #[inline]
    pub fn is_filling(&self) -> bool {
        self.pinned.get() > self.pinned_limit / 8
    }

    /// The pinned bytes that closes must free. It aims an eighth below the limit, so that this is rare.
    #[inline]
    pub fn excess(&self) -> Option<usize> {
        let is_due = self.pinned.get() > self.pinned_limit && self.evicting.get() == 0;
        is_due.then(|| self.pinned.get() - self.pinned_limit / 8 * 7)
    }

    pub fn note_evicting(&self) {
        self.evicting.update(|count| count + 1);
    }

    pub fn note_evicted(&self) {
        self.evicting.update(|count| count - 1);
    }

    pub fn bytes(&self) -> usize {
        self.pinned.get() + self.in_transit.get()
    }
}

/// One connection's parcels that wait for room in another shard's inbox, in order.
#[derive(Default)]
pub(super) struct Transit(VecDeque<Parcel>);

impl Transit {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn front(&self) -> Option<&Parcel> {
        self.0.front()
    }

    pub fn push(&mut self, parcel: Parcel, pressure: &Pressure) {
        pressure.replace(&pressure.in_transit, 0, parcel.bytes());
        self.0.push_back(parcel);
    }

    /// Takes parcels whose receivers are on `shard` now, up to one full parcel's worth.
    pub fn pop_batch(&mut self, shard: usize, places: &Places, pressure: &Pressure) -> Vec<Parcel> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        let mut is_closed = false;
        for _ in 0..self.0.len() {
            let Some(parcel) = self.0.pop_front() else { break };
            let its_shard = places.shard_of(parcel.to);
            let is_too_much = !batch.is_empty() && bytes + parcel.bytes() > BATCH_BYTES;
            // Once one has to stay, a later one for the same receiver must not overtake it.
            is_closed |= its_shard.is_none_or(|its_shard| its_shard == shard && is_too_much);
            if is_closed || its_shard != Some(shard) {
                self.0.push_back(parcel);
            } else {
                bytes += parcel.bytes();
                batch.push(parcel);
            }
        }
        pressure.replace(&pressure.in_transit, bytes, 0);
        if self.0.is_empty() {
            self.0 = VecDeque::new();
        }
        batch
    }
}
