//! What waits to be written to one receiver.

mod burst;
mod chunk;
mod flows;
mod memory;
mod shed;
#[cfg(test)]
mod tests;

use relayd_common::Moment;
use relayd_common::limits::derp::{
    CONTROL_LANE_BYTES, DISCO_LANE_BYTES, QUEUE_AGE, QUEUE_BEHIND, QUEUE_BYTES,
};
use relayd_common::limits::shard::{WRITE_BUFFERS, WRITE_BYTES};

pub use self::burst::Burst;
use self::chunk::Chunk;
use self::flows::Flows;
pub use self::memory::QueueMemory;
use crate::{Discard, Discards, Lane, PacketCount, Parcel};

/// How a queue stands for the sender that has just added to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub its_bytes: usize,
    /// Whether packets were dropped to make room.
    pub overflowed: bool,
}

/// Whole frames in plaintext, so that a drop never tears the stream. Senders get equal shares of the bytes, and
/// when it is full the one with the most in it loses its oldest packets.
#[derive(Debug, Default)]
pub struct SendQueue {
    control: Chunk,
    disco: Chunk,
    data: Flows,
    /// Its part of [`QueueMemory::used`].
    charged: usize,
    waiting_since: Moment,
    pub burst: Burst,
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.data.is_empty() && self.control.frames.is_empty() && self.disco.frames.is_empty()
    }

    /// The heap that its packets take, all of which may be dropped.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.data.bytes() + self.disco.frames.capacity()
    }

    /// The heap that its control frames take, which stay until they are written.
    #[inline]
    pub fn control_bytes(&self) -> usize {
        self.control.frames.capacity()
    }

    fn is_behind(&self, now: Moment) -> bool {
        !self.is_empty() && now.since(self.waiting_since) > QUEUE_BEHIND
    }

    #[inline]
    fn settle(&mut self, memory: &mut QueueMemory) {
        memory.used = memory.used - self.charged + self.bytes();
        self.charged = self.bytes();
    }

    #[inline]
    pub fn push(
        &mut self,
        parcel: Parcel,
        memory: &mut QueueMemory,
        discards: &Discards,
        now: Moment,
    ) -> Backlog {
        if self.is_empty() {
            self.waiting_since = now;
        }
        let fits = |lane: &Chunk, most: usize| lane.frames.len() + parcel.frames.len() <= most;
        let mut backlog = Backlog::default();
        match parcel.lane {
            Lane::Control if fits(&self.control, CONTROL_LANE_BYTES) => {
                self.control.absorb(parcel, &mut memory.pool, now)
            }
            Lane::Control => {
                discards.add(Discard::ControlLaneFull, 1);
                memory.pool.give(parcel.frames);
            }
            Lane::Disco if fits(&self.disco, DISCO_LANE_BYTES) => {
                self.disco.absorb(parcel, &mut memory.pool, now)
            }
            Lane::Disco | Lane::Data | Lane::Foreign(_) => {
                backlog.its_bytes = self.data.push(parcel, memory, now);
            }
        }
        if self.bytes() > QUEUE_BYTES {
            backlog.overflowed = true;
            self.cut_to(QUEUE_BYTES, 0, Discard::QueueFull, memory, discards);
        }
        self.settle(memory);
        backlog
    }

    /// Drops the heaviest senders' oldest packets, but none of a sender that has no more than `spared`.
    fn cut_to(
        &mut self,
        level: usize,
        spared: usize,
        reason: Discard,
        memory: &mut QueueMemory,
        discards: &Discards,
    ) {
        while self.bytes() > level
            && let Some(chunk) = self.data.pop_heaviest(spared, memory)
        {
            chunk.discard(reason, &mut memory.pool, discards);
        }
        if self.bytes() > level && self.disco.frames.capacity() > spared {
            std::mem::take(&mut self.disco).discard_disco(reason, &mut memory.pool, discards);
        }
        self.settle(memory);
    }

    /// Moves the next write's buffers into `batch`, and returns the packets in them.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Vec<Vec<u8>>,
        memory: &mut QueueMemory,
        discards: &Discards,
        now: Moment,
    ) -> PacketCount {
        self.take_up_to(usize::MAX, batch, memory, discards, now)
    }

    /// The same, but it adds no further buffer once it has `most` bytes.
    #[inline]
    pub fn take_up_to(
        &mut self,
        most: usize,
        batch: &mut Vec<Vec<u8>>,
        memory: &mut QueueMemory,
        discards: &Discards,
        now: Moment,
    ) -> PacketCount {
        self.drop_stale(memory, discards, now);
        let mut load = PacketCount::default();
        let mut bytes = 0;
        for lane in [&mut self.control, &mut self.disco].into_iter().filter(|lane| !lane.frames.is_empty()) {
            let chunk = std::mem::take(lane);
            load += chunk.load;
            bytes += chunk.frames.len();
            batch.push(chunk.frames);
        }
        while bytes < self.burst.limit().min(most)
            && batch.len() < WRITE_BUFFERS
            && let Some(chunk) = self.data.serve(WRITE_BYTES.saturating_sub(bytes), memory)
        {
            load += chunk.load;
            bytes += chunk.frames.len();
            batch.push(chunk.frames);
        }
        self.settle(memory);
        load
    }

    #[inline]
    pub fn drop_stale(&mut self, memory: &mut QueueMemory, discards: &Discards, now: Moment) {
        if now.since(self.waiting_since) > QUEUE_AGE {
            // A light sender's packets are late only for the others' sake. They go once those have gone.
            self.drop_while(
                self.data.half_share(),
                |chunk| chunk.is_stale(now),
                Discard::Stale,
                memory,
                discards,
            );
        }
    }

    /// Empties the queue of a receiver that has left.
    pub fn abandon(&mut self, memory: &mut QueueMemory, discards: &Discards) {
        memory.pool.give(std::mem::take(&mut self.control).frames);
        self.drop_while(0, |_| true, Discard::ReceiverGone, memory, discards);
    }

    /// Takes it off one shard's account. Its next change puts it on that of the shard where it then is.
    pub fn leave(&mut self, memory: &mut QueueMemory) {
        memory.used -= std::mem::take(&mut self.charged);
    }

    /// Gives back what a busy queue keeps for its next packets.
    pub fn shrink(&mut self, memory: &mut QueueMemory) {
        self.data.shrink();
        self.settle(memory);
    }

    fn drop_while(
        &mut self,
        spared: usize,
        doomed: impl Fn(&Chunk) -> bool,
        reason: Discard,
        memory: &mut QueueMemory,
        discards: &Discards,
    ) {
        if doomed(&self.disco) {
            std::mem::take(&mut self.disco).discard_disco(reason, &mut memory.pool, discards);
        }
        self.data.drop_while(spared, doomed, memory, |chunk, memory| {
            chunk.discard(reason, &mut memory.pool, discards)
        });
        self.settle(memory);
    }
}
