use std::collections::VecDeque;

use relayd_common::limits::derp::{
    CONTROL_LANE_BYTES, DISCO_LANE_BYTES, QUEUE_AGE, QUEUE_BEHIND, QUEUE_BYTES, QUEUE_BYTES_WHEN_SHORT,
    QUEUE_FILL, QUEUE_FLOWS,
};
use relayd_common::limits::shard::{SPARE_FLOWS, WRITE_BUFFERS, WRITE_BYTES};
use relayd_common::{Moment, Pool, Tally};

use crate::parcel::PARCEL_BYTES;
use crate::{Discard, Lane, Load, Parcel};

/// What the queues of one shard share.
#[derive(Debug)]
pub struct QueueMemory {
    pub pool: Pool,
    budget: usize,
    used: usize,
    /// Emptied flows' lists, so that starting a flow allocates nothing.
    spare: Vec<VecDeque<Chunk>>,
}

impl QueueMemory {
    pub fn new(pool: Pool, budget: usize) -> Self {
        Self { pool, budget, used: 0, spare: Vec::new() }
    }
}

#[derive(Debug, Default)]
struct Chunk {
    frames: Vec<u8>,
    load: Load,
    since: Moment,
}

impl Chunk {
    #[inline]
    fn absorb(&mut self, parcel: Parcel, pool: &mut Pool, now: Moment) {
        if self.frames.is_empty() {
            *self = Self { frames: parcel.frames, load: parcel.load, since: now };
        } else {
            pool.grow(&mut self.frames, parcel.frames.len());
            self.frames.extend_from_slice(&parcel.frames);
            self.load += parcel.load;
            pool.give(parcel.frames);
        }
    }

    fn is_stale(&self, now: Moment) -> bool {
        now.since(self.since) > QUEUE_AGE
    }

    fn discard(self, reason: Discard, pool: &mut Pool, discards: &Tally<Discard>) {
        discards.add(reason, self.load.packets.into());
        pool.give(self.frames);
    }
}

/// How a queue stands for the sender that has just added to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backlog {
    pub its_bytes: usize,
    /// Whether packets were dropped to make room.
    pub overflowed: bool,
}

/// One sender's chunks. Never empty.
#[derive(Debug)]
struct Flow {
    id: u32,
    bytes: usize,
    chunks: VecDeque<Chunk>,
}

/// What waits to be written to one receiver: whole frames in plaintext, so that a drop never tears the
/// stream. Senders take turns, and when it is full the one with the most in it loses its oldest packets.
#[derive(Debug, Default)]
pub struct SendQueue {
    control: Chunk,
    disco: Chunk,
    flows: VecDeque<Flow>,
    /// The capacity of the flows' buffers, which is what they cost.
    bytes: usize,
    waiting_since: Moment,
}

impl SendQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty() && self.control.frames.is_empty() && self.disco.frames.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    #[inline]
    pub fn push(
        &mut self,
        parcel: Parcel,
        memory: &mut QueueMemory,
        discards: &Tally<Discard>,
        now: Moment,
    ) -> Backlog {
        let fits = |lane: &Chunk, most: usize| lane.frames.len() + parcel.frames.len() <= most;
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
            Lane::Disco | Lane::Data => {
                let its_bytes = self.push_data(parcel, memory, now);
                let before = self.bytes;
                self.shed(memory, discards, now);
                return Backlog { its_bytes, overflowed: self.bytes < before };
            }
        }
        Backlog::default()
    }

    #[inline]
    fn push_data(&mut self, parcel: Parcel, memory: &mut QueueMemory, now: Moment) -> usize {
        if self.flows.is_empty() {
            self.waiting_since = now;
        }
        let id = parcel.from.generation() % QUEUE_FLOWS;
        let place = self.flows.iter().position(|flow| flow.id == id).unwrap_or_else(|| {
            self.flows.push_back(Flow { id, bytes: 0, chunks: memory.spare.pop().unwrap_or_default() });
            self.flows.len() - 1
        });
        let flow = &mut self.flows[place];
        let has_room = |tail: &&mut Chunk| {
            tail.frames.len() + parcel.frames.len() <= PARCEL_BYTES && now.since(tail.since) < QUEUE_FILL
        };
        let cost = if let Some(tail) = flow.chunks.back_mut().filter(has_room) {
            let before = tail.frames.capacity();
            tail.absorb(parcel, &mut memory.pool, now);
            tail.frames.capacity() - before
        } else {
            let cost = parcel.frames.capacity();
            flow.chunks.push_back(Chunk { frames: parcel.frames, load: parcel.load, since: now });
            cost
        };
        flow.bytes += cost;
        self.bytes += cost;
        memory.used += cost;
        flow.bytes
    }

    #[inline]
    fn shed(&mut self, memory: &mut QueueMemory, discards: &Tally<Discard>, now: Moment) {
        loop {
            let behind = self.bytes > QUEUE_BYTES_WHEN_SHORT && now.since(self.waiting_since) > QUEUE_BEHIND;
            let reason = match self.bytes > QUEUE_BYTES {
                true => Discard::QueueFull,
                false if behind && memory.used > memory.budget => Discard::MemoryBudget,
                false => return,
            };
            let heaviest = (0..self.flows.len()).max_by_key(|&place| self.flows[place].bytes);
            let Some(chunk) = heaviest.and_then(|place| self.pop(place, memory)) else { return };
            chunk.discard(reason, &mut memory.pool, discards);
        }
    }

    /// Takes the oldest chunk of a flow, and the flow with it if that was its last.
    #[inline]
    fn pop(&mut self, place: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let flow = self.flows.get_mut(place)?;
        let chunk = flow.chunks.pop_front()?;
        let cost = chunk.frames.capacity();
        flow.bytes -= cost;
        self.bytes -= cost;
        memory.used -= cost;
        if flow.chunks.is_empty() {
            let emptied = self.flows.remove(place)?;
            if memory.spare.len() < SPARE_FLOWS {
                memory.spare.push(emptied.chunks);
            }
        }
        Some(chunk)
    }

    /// Moves the next write's buffers into `batch`, and returns the packets in them.
    #[inline]
    pub fn take(
        &mut self,
        batch: &mut Vec<Vec<u8>>,
        memory: &mut QueueMemory,
        discards: &Tally<Discard>,
        now: Moment,
    ) -> Load {
        self.drop_stale(memory, discards, now);
        let (mut load, mut bytes) = (Load::default(), 0);
        for lane in [&mut self.control, &mut self.disco].into_iter().filter(|lane| !lane.frames.is_empty()) {
            let chunk = std::mem::take(lane);
            load += chunk.load;
            bytes += chunk.frames.len();
            batch.push(chunk.frames);
        }
        while let Some(next) = self.flows.front().and_then(|flow| flow.chunks.front()) {
            if bytes + next.frames.len() > WRITE_BYTES || batch.len() >= WRITE_BUFFERS {
                break;
            }
            let flows_before = self.flows.len();
            let Some(chunk) = self.pop(0, memory) else { break };
            if self.flows.len() == flows_before {
                self.flows.rotate_left(1);
            }
            load += chunk.load;
            bytes += chunk.frames.len();
            batch.push(chunk.frames);
        }
        load
    }

    #[inline]
    pub fn drop_stale(&mut self, memory: &mut QueueMemory, discards: &Tally<Discard>, now: Moment) {
        if !self.disco.frames.is_empty() && self.disco.is_stale(now) {
            std::mem::take(&mut self.disco).discard(Discard::Stale, &mut memory.pool, discards);
        }
        if now.since(self.waiting_since) > QUEUE_AGE {
            self.drop_while(|chunk| chunk.is_stale(now), Discard::Stale, memory, discards);
        }
    }

    /// Empties the queue of a receiver that has left.
    pub fn abandon(&mut self, memory: &mut QueueMemory, discards: &Tally<Discard>) {
        std::mem::take(&mut self.disco).discard(Discard::ReceiverGone, &mut memory.pool, discards);
        self.drop_while(|_| true, Discard::ReceiverGone, memory, discards);
    }

    fn drop_while(
        &mut self,
        doomed: impl Fn(&Chunk) -> bool,
        reason: Discard,
        memory: &mut QueueMemory,
        discards: &Tally<Discard>,
    ) {
        let mut place = 0;
        while let Some(flow) = self.flows.get(place) {
            match flow.chunks.front().is_some_and(&doomed).then(|| self.pop(place, memory)).flatten() {
                Some(chunk) => chunk.discard(reason, &mut memory.pool, discards),
                None => place += 1,
            }
        }
    }
}

#[cfg(test)]
mod tests;
