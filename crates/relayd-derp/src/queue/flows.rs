//! The data lane: a queue for each sender, served by bytes.
//!
//! It is start-time fair queuing with a head start. Each flow counts the bytes that it has been served, and the
//! chunk that would end soonest goes next. Bulk flows run up to [`QUEUE_CREDIT_BYTES`] ahead of the virtual clock
//! and a new or light flow starts at it, which does what fq_codel's list of new flows does, for any packet size.

use std::collections::VecDeque;

use relayd_common::Moment;
use relayd_common::limits::derp::{QUEUE_CREDIT_BYTES, QUEUE_FILL, QUEUE_FLOWS};

use super::chunk::Chunk;
use super::memory::QueueMemory;
use crate::parcel::{ALLOCATION_OVERHEAD, PARCEL_BYTES};
use crate::{Lane, Parcel};

/// The flow of every sender beyond [`QUEUE_FLOWS`]. No route's generation is this large.
const SHARED: u64 = u64::MAX;
/// Sets another tenant's flow apart from every generation.
const FOREIGN: u64 = 1 << 32;
/// Places that a busy queue keeps when it empties.
const KEPT_FLOWS: usize = 16;

#[derive(Debug)]
struct Flow {
    id: u64,
    /// The virtual time at which its next chunk starts. An emptied flow stays until the clock has reached it.
    start: u64,
    /// What its chunks and their list take.
    bytes: usize,
    chunks: VecDeque<Chunk>,
    /// Whether its sender may have older packets in the shared flow, which must go first.
    follows_shared: bool,
}

#[derive(Debug, Default)]
pub(super) struct Flows {
    flows: Vec<Flow>,
    /// Flows that have chunks.
    backlogged: usize,
    clock: u64,
    bytes: usize,
}

impl Flow {
    fn list_bytes(&self) -> usize {
        self.chunks.capacity() * size_of::<Chunk>()
    }
}

impl Flows {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.backlogged == 0
    }

    /// The heap that it takes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes + self.flows.capacity().saturating_sub(KEPT_FLOWS) * size_of::<Flow>()
    }

    /// Returns what the sender's flow now takes.
    #[inline]
    pub fn push(&mut self, parcel: Parcel, memory: &mut QueueMemory, now: Moment) -> usize {
        let place = self.place_of(match parcel.lane {
            Lane::Foreign(tenant) => FOREIGN | u64::from(tenant),
            _ => parcel.from.generation().into(),
        });
        let flow = &mut self.flows[place];
        let before = flow.bytes;
        if flow.chunks.is_empty() {
            flow.start = flow.start.max(self.clock);
            flow.chunks = memory.take_list();
            flow.bytes = flow.list_bytes();
            self.backlogged += 1;
        }
        let has_room = |tail: &&mut Chunk| {
            tail.frames.len() + parcel.frames.len() <= PARCEL_BYTES && now.since(tail.since) < QUEUE_FILL
        };
        if let Some(tail) = flow.chunks.back_mut().filter(has_room) {
            flow.bytes -= tail.frames.capacity();
            if memory.is_filling() {
                // The next size of pooled buffer is eight times as large.
                tail.frames.reserve(parcel.frames.len());
            }
            tail.absorb(parcel, &mut memory.pool, now);
            flow.bytes += tail.frames.capacity();
        } else {
            let Parcel { frames, load, .. } =
                if memory.is_filling() { parcel.compacted(&mut memory.pool) } else { parcel };
            flow.bytes += frames.capacity() + ALLOCATION_OVERHEAD;
            flow.bytes -= flow.list_bytes();
            flow.chunks.push_back(Chunk { frames, load, since: now });
            flow.bytes += flow.list_bytes();
        }
        self.bytes += flow.bytes - before;
        flow.bytes
    }

    #[inline]
    fn place_of(&mut self, id: u64) -> usize {
        let find = |flows: &[Flow], id| flows.iter().position(|flow| flow.id == id);
        if let Some(place) = find(&self.flows, id) {
            return place;
        }
        let crowded = self.flows.len() >= QUEUE_FLOWS;
        self.flows.retain(|flow| !flow.chunks.is_empty() || (flow.start > self.clock && !crowded));
        let shared = find(&self.flows, SHARED);
        let must_share = self.flows.len() >= QUEUE_FLOWS;
        if let Some(place) = shared.filter(|_| must_share) {
            return place;
        }
        let id = if must_share { SHARED } else { id };
        let follows_shared = shared.is_some();
        self.flows.push(Flow { id, start: self.clock, bytes: 0, chunks: VecDeque::new(), follows_shared });
        self.flows.len() - 1
    }

    /// Takes the chunk whose turn it is, unless it is longer than `room`.
    #[inline]
    pub fn serve(&mut self, room: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let oldest_shared =
            self.flows.iter().find(|flow| flow.id == SHARED).and_then(|flow| flow.chunks.front());
        let heads = self.flows.iter().enumerate().filter_map(|(place, flow)| {
            let head = flow.chunks.front()?;
            let must_wait =
                flow.follows_shared && oldest_shared.is_some_and(|shared| shared.since <= head.since);
            (!must_wait).then_some((flow.start + head.frames.len() as u64, place, head.frames.len()))
        });
        let (end, place, length) = heads.min().filter(|&(.., length)| length <= room)?;
        // The clock also creeps on by half an equal share, so that a run of newcomers cannot stop it.
        let crept = self.clock + (length / (2 * self.backlogged)) as u64;
        self.clock = crept.max(self.flows[place].start.saturating_sub(QUEUE_CREDIT_BYTES as u64));
        self.flows[place].start = end;
        self.pop(place, memory)
    }

    /// Takes the oldest chunk of the flow that holds the most, if that is more than `spared`.
    pub fn pop_heaviest(&mut self, spared: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let heaviest = (0..self.flows.len()).max_by_key(|&place| self.flows[place].bytes)?;
        (self.flows[heaviest].bytes > spared).then(|| self.pop(heaviest, memory))?
    }

    /// Half of what each waiting sender would hold if all held the same.
    pub fn half_share(&self) -> usize {
        self.bytes / self.backlogged.max(1) / 2
    }

    /// Takes chunks off the front of every flow that holds `spared` or more, for as long as `doomed` says so.
    pub fn drop_while(
        &mut self,
        spared: usize,
        doomed: impl Fn(&Chunk) -> bool,
        memory: &mut QueueMemory,
        mut discard: impl FnMut(Chunk, &mut QueueMemory),
    ) {
        for place in 0..self.flows.len() {
            if self.flows.get(place).is_some_and(|flow| flow.bytes < spared) {
                continue;
            }
            while self.flows.get(place).and_then(|flow| flow.chunks.front()).is_some_and(&doomed)
                && let Some(chunk) = self.pop(place, memory)
            {
                discard(chunk, memory);
            }
        }
    }

    #[inline]
    fn pop(&mut self, place: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let flow = &mut self.flows[place];
        let chunk = flow.chunks.pop_front()?;
        self.bytes -= flow.bytes;
        flow.bytes -= chunk.frames.capacity() + ALLOCATION_OVERHEAD + flow.list_bytes();
        if flow.chunks.is_empty() {
            memory.give_list(std::mem::take(&mut flow.chunks));
            self.backlogged -= 1;
        } else if flow.chunks.capacity() > 8 * flow.chunks.len().max(4) {
            flow.chunks.shrink_to(2 * flow.chunks.len());
        }
        flow.bytes += flow.list_bytes();
        self.bytes += flow.bytes;
        if self.backlogged == 0 {
            self.flows.clear();
            self.flows.shrink_to(KEPT_FLOWS);
        }
        Some(chunk)
    }

    pub fn shrink(&mut self) {
        self.flows.shrink_to_fit();
    }
}
