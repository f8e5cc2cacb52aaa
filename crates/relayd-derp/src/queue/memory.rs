//! What the queues of one shard share.

use std::collections::VecDeque;

use relayd_common::Pool;
use relayd_common::limits::derp::COMPACT_FROM_BYTES;
use relayd_common::limits::shard::SPARE_FLOWS;

use super::chunk::Chunk;

/// The longest list that is worth keeping for another flow.
const SPARE_LIST_CHUNKS: usize = 16;

#[derive(Debug)]
pub struct QueueMemory {
    pub pool: Pool,
    pub(super) budget: usize,
    pub(super) used: usize,
    /// Emptied flows' lists, so that starting a flow allocates nothing.
    spare: Vec<VecDeque<Chunk>>,
}

impl QueueMemory {
    pub fn new(pool: Pool, budget: usize) -> Self {
        Self { pool, budget, used: 0, spare: Vec::new() }
    }

    pub fn used(&self) -> usize {
        self.used
    }

    /// Whether to call [`Self::shed`].
    #[inline]
    pub fn is_overdrawn(&self) -> bool {
        self.used > self.budget
    }

    /// Frees what is only kept for reuse.
    pub fn release(&mut self) {
        self.pool.release();
        self.spare = Vec::new();
    }

    /// Whether buffers should fit their packets, at the price of a copy.
    #[inline]
    pub(super) fn is_filling(&self) -> bool {
        self.used >= COMPACT_FROM_BYTES.min(self.budget / 4)
    }

    #[inline]
    pub(super) fn take_list(&mut self) -> VecDeque<Chunk> {
        self.spare.pop().unwrap_or_default()
    }

    #[inline]
    pub(super) fn give_list(&mut self, list: VecDeque<Chunk>) {
        if self.spare.len() < SPARE_FLOWS && list.capacity() <= SPARE_LIST_CHUNKS {
            self.spare.push(list);
        }
    }
}
