//! What the connections of one shard share.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::task::Waker;

use relayd_common::{Charge, Pool};
use relayd_derp::{Counters, Outbox, QueueMemory, Wakeup};
use relayd_runtime::Buffers;

use super::mailbox::ShardHandle;
use super::pressure::Pressure;
use super::server::Derp;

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
    /// What has come since the moderator's last turn, and whether any of it came from or went to another shard.
    pub wakeup: Cell<Wakeup>,
    pub has_crossed: Cell<bool>,
    pub moderator: RefCell<Waker>,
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
            wakeup: Cell::default(),
            has_crossed: Cell::default(),
            moderator: RefCell::new(Waker::noop().clone()),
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

    #[inline]
    pub fn note_packets(&self, packets: u32, is_streamed: bool) {
        let before = self.wakeup.get();
        let streamed = before.streamed.wrapping_add(if is_streamed { packets } else { 0 });
        self.wakeup.set(Wakeup { packets: before.packets.wrapping_add(packets), streamed });
        if before.packets == 0 && packets > 0 {
            self.moderator.borrow().wake_by_ref();
        }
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
