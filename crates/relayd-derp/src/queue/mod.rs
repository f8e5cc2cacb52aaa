//! What waits to be written to one receiver.
//!
//! There are three lanes, each of which overtakes the next: control frames, disco, and data. The data lane is a
//! [`FairQueue`]. What has waited too long, or does not fit, is dropped here, as whole frames and before encryption.

mod codel;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::DerefMut;
use std::time::Duration;

use relayd_common::limits::derp::{QUEUE_AGE, QUEUE_BYTES};
use relayd_common::{Moment, Pool, WRITE_BUFFERS, WRITE_BYTES};
use relayd_sessions::Route;

use self::codel::Codel;
use crate::parcel::{ALLOCATION_OVERHEAD, PARCEL_BYTES};
use crate::{Discard, Discards, Lane, PacketCount, Parcel};

/// What the kernel holds for one receiver and has not yet sent. The rest waits in the relay's queue, which
/// is fair. Bytes in flight do not count, so this does not limit a long path.
pub const UNSENT_BYTES: u32 = 128 << 10;
/// For a slow receiver, that and each write are cut to what it drains in this time.
const BURST_TIME: Duration = Duration::from_millis(10);
/// The least to which a write is cut.
pub const MIN_BURST_BYTES: usize = 8 << 10;
/// How long writes must have waited for a receiver before its rate is worked out anew.
const DRAIN_WINDOW: Duration = Duration::from_millis(100);
/// How long a queue must go without emptying for its receiver to be behind.
const QUEUE_BEHIND: Duration = Duration::from_millis(10);
/// Senders that one queue tells apart. Further ones share one place.
const QUEUE_FLOWS: usize = 512;
/// What a new or light sender may send ahead of the bulk senders.
const QUEUE_CREDIT_BYTES: usize = 64 << 10;
/// A sender with no more than this in a queue is light, and is the last to lose packets when memory is short.
pub const LIGHT_FLOW_BYTES: usize = 4 << 10;
/// Once a shard's queues hold this much, a small packet waits in a buffer of its own size.
const COMPACT_FROM_BYTES: usize = 1 << 20;
/// How long a queued buffer takes further packets. Its packets go stale together.
const QUEUE_FILL: Duration = Duration::from_millis(50);
/// Control frames queued for one receiver.
const CONTROL_LANE_BYTES: usize = 64 << 10;
/// Disco packets queued for one receiver. Further ones wait with the data.
const DISCO_LANE_BYTES: usize = 16 << 10;
/// Queue length from which a fast receiver holds its bulk senders back.
const HOLD_FROM_BYTES: usize = 256 << 10;
/// One sender's part of that queue that makes it a bulk sender.
const HOLD_SENDER_BYTES: usize = 32 << 10;
/// Bytes a second that make a receiver fast: 100 Mbit/s.
const HOLD_DRAIN_RATE: u64 = 12_500_000;
/// The longest that a fast receiver holds a sender after it stops draining.
const HOLD: Duration = Duration::from_millis(50);
/// What a queue may hold when bridged packets join it. Small ones overtake them by UDP, and WireGuard discards a packet
/// that is 8,128 behind: this is at most 5,000.
const BRIDGED_BYTES: usize = 2 << 20;
/// How long a bridged packet may wait, whatever CoDel says.
const BRIDGED_AGE: Duration = Duration::from_secs(3);
/// Emptied lists of chunks that a shard keeps for reuse.
const SPARE_FLOWS: usize = 256;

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
    data: FairQueue,
    /// Its part of [`QueueMemory::used`].
    charged: usize,
    waiting_since: Moment,
    pub burst: Burst,
    /// Of the receiver's connection, in microseconds. A repair takes that long.
    pub round_trip_micros: u32,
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
        let most = if parcel.lane == Lane::Bridged { BRIDGED_BYTES } else { QUEUE_BYTES };
        match parcel.lane {
            Lane::Control if fits(&self.control, CONTROL_LANE_BYTES) => {
                self.control.absorb(parcel, &mut memory.pool, now)
            }
            Lane::Control => {
                discards.add(Discard::ControlLaneFull, PacketCount::packet(&[]), false);
                memory.pool.give(parcel.frames);
            }
            Lane::Disco if fits(&self.disco, DISCO_LANE_BYTES) => {
                self.disco.absorb(parcel, &mut memory.pool, now)
            }
            Lane::Disco | Lane::Data | Lane::Bridged | Lane::Foreign(_) => {
                backlog.its_bytes = self.data.push(parcel, memory, now);
            }
        }
        if self.bytes() > most {
            backlog.overflowed = true;
            self.cut_to(most, 0, Discard::QueueFull, memory, discards);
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
            && let Some(place) = self.data.next(WRITE_BYTES.saturating_sub(bytes))
        {
            let is_doomed = self.data.is_doomed(place, self.round_trip_micros, now);
            let Some(chunk) = self.data.pop(place, memory) else { break };
            if is_doomed {
                chunk.discard(Discard::Stale, &mut memory.pool, discards);
                continue;
            }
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
                |chunk, most| now.since(chunk.since) > most,
                Discard::Stale,
                memory,
                discards,
            );
        }
    }

    /// Empties the queue of a receiver that has left.
    pub fn abandon(&mut self, memory: &mut QueueMemory, discards: &Discards) {
        memory.pool.give(std::mem::take(&mut self.control).frames);
        self.drop_while(0, |_, _| true, Discard::ReceiverGone, memory, discards);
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
        doomed: impl Fn(&Chunk, Duration) -> bool,
        reason: Discard,
        memory: &mut QueueMemory,
        discards: &Discards,
    ) {
        if doomed(&self.disco, QUEUE_AGE) {
            std::mem::take(&mut self.disco).discard_disco(reason, &mut memory.pool, discards);
        }
        self.data.drop_while(spared, doomed, memory, |chunk, memory| {
            chunk.discard(reason, &mut memory.pool, discards)
        });
        self.settle(memory);
    }
}

// The data lane: a queue for each sender, served by bytes.
//
// It is start-time fair queuing with a head start. Each subqueue counts the bytes that it has been served, and the
// chunk that would end soonest goes next. Bulk subqueues run up to [`QUEUE_CREDIT_BYTES`] ahead of the virtual clock
// and a new or light subqueue starts at it, which does what fq_codel's list of new flows does, for any packet size.

/// The subqueue of every sender beyond [`QUEUE_FLOWS`]. No route's generation is this large.
const SHARED: u64 = u64::MAX;
/// Sets another tenant's subqueue apart from every generation.
const FOREIGN: u64 = 1 << 32;
/// Places that a busy queue keeps when it empties.
const KEPT_SUBQUEUES: usize = 16;

#[derive(Debug)]
struct SubQueue {
    id: u64,
    /// The virtual time at which its next chunk starts. An emptied subqueue stays until the clock has reached it.
    start: u64,
    /// What its chunks and their list take.
    bytes: usize,
    chunks: VecDeque<Chunk>,
    /// Whether its sender may have older packets in the shared subqueue, which must go first.
    follows_shared: bool,
    /// For bridged packets.
    codel: Option<Codel>,
}

#[derive(Debug, Default)]
pub(super) struct FairQueue {
    subqueues: Vec<SubQueue>,
    /// Subqueues that have chunks.
    backlogged: usize,
    clock: u64,
    bytes: usize,
}

impl SubQueue {
    fn longest_wait(&self) -> Duration {
        if self.codel.is_some() { BRIDGED_AGE } else { QUEUE_AGE }
    }

    fn list_bytes(&self) -> usize {
        self.chunks.capacity() * size_of::<Chunk>()
    }
}

impl FairQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.backlogged == 0
    }

    /// The heap that it takes.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes + self.subqueues.capacity().saturating_sub(KEPT_SUBQUEUES) * size_of::<SubQueue>()
    }

    /// Returns what the sender's subqueue now takes.
    #[inline]
    pub fn push(&mut self, parcel: Parcel, memory: &mut QueueMemory, now: Moment) -> usize {
        let place = self.place_of(match parcel.lane {
            Lane::Foreign(tenant) => FOREIGN | u64::from(tenant),
            _ => parcel.from.generation().into(),
        });
        let subqueue = &mut self.subqueues[place];
        let before = subqueue.bytes;
        if subqueue.chunks.is_empty() {
            subqueue.start = subqueue.start.max(self.clock);
            subqueue.codel = (parcel.lane == Lane::Bridged).then(Codel::default);
            subqueue.chunks = memory.take_list();
            subqueue.bytes = subqueue.list_bytes();
            self.backlogged += 1;
        }
        let has_room = |tail: &&mut Chunk| {
            tail.frames.len() + parcel.frames.len() <= PARCEL_BYTES && now.since(tail.since) < QUEUE_FILL
        };
        if let Some(tail) = subqueue.chunks.back_mut().filter(has_room) {
            subqueue.bytes -= tail.frames.capacity();
            if memory.is_filling() {
                // The next size of pooled buffer is eight times as large.
                tail.frames.reserve(parcel.frames.len());
            }
            tail.absorb(parcel, &mut memory.pool, now);
            subqueue.bytes += tail.frames.capacity();
        } else {
            let Parcel { frames, load, .. } =
                if memory.is_filling() { parcel.compacted(&mut memory.pool) } else { parcel };
            subqueue.bytes += frames.capacity() + ALLOCATION_OVERHEAD;
            subqueue.bytes -= subqueue.list_bytes();
            subqueue.chunks.push_back(Chunk { frames, load, since: now });
            subqueue.bytes += subqueue.list_bytes();
        }
        self.bytes += subqueue.bytes - before;
        subqueue.bytes
    }

    #[inline]
    fn place_of(&mut self, id: u64) -> usize {
        let find = |subqueues: &[SubQueue], id| subqueues.iter().position(|subqueue| subqueue.id == id);
        if let Some(place) = find(&self.subqueues, id) {
            return place;
        }
        let crowded = self.subqueues.len() >= QUEUE_FLOWS;
        self.subqueues
            .retain(|subqueue| !subqueue.chunks.is_empty() || (subqueue.start > self.clock && !crowded));
        let shared = find(&self.subqueues, SHARED);
        let must_share = self.subqueues.len() >= QUEUE_FLOWS;
        if let Some(place) = shared.filter(|_| must_share) {
            return place;
        }
        let id = if must_share { SHARED } else { id };
        let follows_shared = shared.is_some();
        self.subqueues.push(SubQueue {
            id,
            start: self.clock,
            bytes: 0,
            chunks: VecDeque::new(),
            follows_shared,
            codel: None,
        });
        self.subqueues.len() - 1
    }

    /// Gives the next turn to a subqueue, unless its first chunk is longer than `room`. The caller pops that chunk.
    #[inline]
    fn next(&mut self, room: usize) -> Option<usize> {
        let oldest_shared = self
            .subqueues
            .iter()
            .find(|subqueue| subqueue.id == SHARED)
            .and_then(|subqueue| subqueue.chunks.front());
        let heads = self.subqueues.iter().enumerate().filter_map(|(place, subqueue)| {
            let head = subqueue.chunks.front()?;
            let must_wait =
                subqueue.follows_shared && oldest_shared.is_some_and(|shared| shared.since <= head.since);
            (!must_wait).then_some((subqueue.start + head.frames.len() as u64, place, head.frames.len()))
        });
        let (end, place, length) = heads.min().filter(|&(.., length)| length <= room)?;
        // The clock also creeps on by half an equal share, so that a run of newcomers cannot stop it.
        let crept = self.clock + (length / (2 * self.backlogged)) as u64;
        self.clock = crept.max(self.subqueues[place].start.saturating_sub(QUEUE_CREDIT_BYTES as u64));
        self.subqueues[place].start = end;
        Some(place)
    }

    /// Whether a subqueue's first chunk should be dropped, to tell a bridged stream that it is too fast.
    #[inline]
    fn is_doomed(&mut self, place: usize, round_trip_micros: u32, now: Moment) -> bool {
        let SubQueue { chunks, codel, .. } = &mut self.subqueues[place];
        let round_trip = Duration::from_micros(round_trip_micros.into());
        chunks
            .front()
            .zip(codel.as_mut())
            .is_some_and(|(head, codel)| codel.drops(now.since(head.since), round_trip, now))
    }

    /// Takes the oldest chunk of the subqueue that holds the most, if that is more than `spared`.
    pub fn pop_heaviest(&mut self, spared: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let heaviest = (0..self.subqueues.len()).max_by_key(|&place| self.subqueues[place].bytes)?;
        (self.subqueues[heaviest].bytes > spared).then(|| self.pop(heaviest, memory))?
    }

    /// Half of what each waiting sender would hold if all held the same.
    pub fn half_share(&self) -> usize {
        self.bytes / self.backlogged.max(1) / 2
    }

    /// Takes chunks off the front of every subqueue that holds `spared` or more, for as long as `doomed` says so.
    /// That is also given how long a chunk may wait there.
    pub fn drop_while(
        &mut self,
        spared: usize,
        doomed: impl Fn(&Chunk, Duration) -> bool,
        memory: &mut QueueMemory,
        mut discard: impl FnMut(Chunk, &mut QueueMemory),
    ) {
        for place in 0..self.subqueues.len() {
            if self.subqueues.get(place).is_some_and(|subqueue| subqueue.bytes < spared) {
                continue;
            }
            let is_doomed =
                |it: &SubQueue| it.chunks.front().is_some_and(|head| doomed(head, it.longest_wait()));
            while self.subqueues.get(place).is_some_and(is_doomed)
                && let Some(chunk) = self.pop(place, memory)
            {
                discard(chunk, memory);
            }
        }
    }

    #[inline]
    fn pop(&mut self, place: usize, memory: &mut QueueMemory) -> Option<Chunk> {
        let subqueue = &mut self.subqueues[place];
        let chunk = subqueue.chunks.pop_front()?;
        self.bytes -= subqueue.bytes;
        subqueue.bytes -= chunk.frames.capacity() + ALLOCATION_OVERHEAD + subqueue.list_bytes();
        if subqueue.chunks.is_empty() {
            memory.give_list(std::mem::take(&mut subqueue.chunks));
            self.backlogged -= 1;
        } else if subqueue.chunks.capacity() > 8 * subqueue.chunks.len().max(4) {
            subqueue.chunks.shrink_to(2 * subqueue.chunks.len());
        }
        subqueue.bytes += subqueue.list_bytes();
        self.bytes += subqueue.bytes;
        if self.backlogged == 0 {
            self.subqueues.clear();
            self.subqueues.shrink_to(KEPT_SUBQUEUES);
        }
        Some(chunk)
    }

    pub fn shrink(&mut self) {
        self.subqueues.shrink_to_fit();
    }
}

/// Whole frames in one buffer, which are written or dropped together.
#[derive(Debug, Default)]
pub(super) struct Chunk {
    pub frames: Vec<u8>,
    pub load: PacketCount,
    pub since: Moment,
}

impl Chunk {
    #[inline]
    pub fn absorb(&mut self, parcel: Parcel, pool: &mut Pool, now: Moment) {
        if self.frames.is_empty() {
            *self = Self { frames: parcel.frames, load: parcel.load, since: now };
        } else {
            pool.grow(&mut self.frames, parcel.frames.len());
            self.frames.extend_from_slice(&parcel.frames);
            self.load += parcel.load;
            pool.give(parcel.frames);
        }
    }

    pub fn discard_disco(self, reason: Discard, pool: &mut Pool, discards: &Discards) {
        discards.add(reason, self.load, true);
        pool.give(self.frames);
    }

    pub fn discard(self, reason: Discard, pool: &mut Pool, discards: &Discards) {
        discards.add(reason, self.load, false);
        pool.give(self.frames);
    }
}

/// Sizes a receiver's writes by the rate at which it drains, as Linux's byte queue limits do for a network card.
/// What has left the queue cannot be overtaken, so for a slow receiver that must be little.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    limit: u32,
    written: u32,
    waited_micros: u32,
}

impl Default for Burst {
    fn default() -> Self {
        Self { limit: UNSENT_BYTES, written: 0, waited_micros: 0 }
    }
}

impl Burst {
    #[inline]
    pub fn limit(self) -> usize {
        self.limit as usize
    }

    /// Counts a write that took `waited`, and says whether the limit has changed.
    #[inline]
    pub fn note_write(&mut self, bytes: usize, waited: Duration) -> bool {
        self.written += bytes as u32;
        self.waited_micros += waited.min(DRAIN_WINDOW * 100).as_micros() as u32;
        if u128::from(self.waited_micros) < DRAIN_WINDOW.as_micros() && self.written < 32 * self.limit {
            return false;
        }
        let drained = u64::from(self.written) * BURST_TIME.as_micros() as u64;
        let drained = drained / u64::from(self.waited_micros.max(1));
        // A power of two, so that a steady rate changes nothing.
        let limit = 1 << drained.clamp(MIN_BURST_BYTES as u64, UNSENT_BYTES.into()).ilog2();
        std::mem::replace(self, Self { limit, ..Self::default() }).limit != limit
    }
}

// What the queues of one shard share.

/// The longest list that is worth keeping for another subqueue.
const SPARE_LIST_CHUNKS: usize = 16;

#[derive(Debug)]
pub struct QueueMemory {
    pub pool: Pool,
    pub(super) budget: usize,
    pub(super) used: usize,
    /// Emptied subqueues' lists, so that starting a subqueue allocates nothing.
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

// Who loses packets when the queues of one shard hold too much together.

impl QueueMemory {
    /// Drops packets until an eighth of the budget is free, so that a look at every queue is rare.
    ///
    /// The longest queues are cut to one length. The bulk senders of receivers that are behind lose first, then
    /// their light senders, and only then receivers that keep up.
    #[cold]
    pub fn shed(
        &mut self,
        queues: &mut [impl DerefMut<Target = SendQueue>],
        discards: &Discards,
        now: Moment,
    ) {
        for (only_behind, spared) in [(true, LIGHT_FLOW_BYTES), (true, 0), (false, 0)] {
            let excess = self.used.saturating_sub(self.budget / 8 * 7);
            if excess == 0 {
                return;
            }
            let mut victims: Vec<_> =
                queues.iter_mut().filter(|queue| !only_behind || queue.is_behind(now)).collect();
            let level = water_level(victims.iter().map(|queue| queue.bytes()).collect(), excess);
            for queue in &mut victims {
                queue.cut_to(level, spared, Discard::MemoryBudget, self, discards);
            }
        }
    }
}

/// The greatest length to which cutting all of `lengths` frees `excess`, or zero.
fn water_level(mut lengths: Vec<usize>, excess: usize) -> usize {
    lengths.sort_unstable_by(|a, b| b.cmp(a));
    let mut above = 0;
    for (place, length) in lengths.iter().enumerate() {
        above += length;
        let level = above.saturating_sub(excess) / (place + 1);
        if lengths.get(place + 1).is_none_or(|&next| level >= next) {
            return level;
        }
    }
    0
}

/// Backpressure: decides when senders stop reading rather than lose packets to one receiver.
///
/// A sender's connection carries its other peers too, so only a fast receiver may hold it. Each write
/// extends `fast_until` by the time it would take at [`HOLD_DRAIN_RATE`], so a slower receiver never qualifies.
#[derive(Debug, Default)]
pub struct Holds {
    fast_until: Moment,
    held: Vec<Route>,
}

impl Holds {
    #[inline]
    pub fn note_written(&mut self, bytes: usize, now: Moment) {
        let earned = Duration::from_micros(bytes as u64 * 1_000_000 / HOLD_DRAIN_RATE);
        self.fast_until = (self.fast_until.max(now - HOLD / 4) + earned).min(now + HOLD);
    }

    /// Until when `sender`, who has `its_bytes` of `queued_bytes` in the queue, should stop reading.
    #[inline]
    pub fn hold(
        &mut self,
        sender: Route,
        its_bytes: usize,
        queued_bytes: usize,
        now: Moment,
    ) -> Option<Moment> {
        if queued_bytes < HOLD_FROM_BYTES || its_bytes < HOLD_SENDER_BYTES || self.fast_until <= now {
            return None;
        }
        if !self.held.contains(&sender) {
            if self.held.len() >= QUEUE_FLOWS {
                return None;
            }
            self.held.push(sender);
        }
        Some(self.fast_until)
    }

    pub fn shrink(&mut self) {
        self.held.shrink_to_fit();
    }

    /// The next sender that may read again.
    #[inline]
    pub fn release(&mut self, queued_bytes: usize) -> Option<Route> {
        if queued_bytes < HOLD_FROM_BYTES / 2 { self.held.pop() } else { None }
    }
}

#[cfg(test)]
mod burst_tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_receivers_rate_both_ways() {
        let mut burst = Burst::default();
        let mut settle = |bytes_per_second: f64| {
            for _ in 0..200 {
                let bytes = burst.limit();
                burst.note_write(bytes, Duration::from_secs_f64(bytes as f64 / bytes_per_second));
            }
            burst.limit() >> 10
        };
        assert_eq!([1e9, 1e6, 1e3, 4e6, 2e7].map(&mut settle), [128, 8, 8, 32, 128]);
    }
}

#[cfg(test)]
mod shed_tests {
    use super::*;

    #[test]
    fn the_longest_are_cut_to_one_level() {
        let level = |excess| water_level(vec![10, 100, 60], excess);
        assert_eq!([20, 40, 60, 140, 143, 999].map(level), [80, 60, 50, 10, 9, 0]);
    }
}

#[cfg(test)]
mod hold_tests {
    use super::*;

    const WRITE: usize = 96 << 10;

    /// A receiver that drained at this rate for a second, and the time of its last write.
    fn drained_at(bytes_per_second: u64) -> (Holds, Moment) {
        let mut holds = Holds::default();
        let mut now = Moment::from_micros(1_000_000);
        for _ in 0..bytes_per_second / WRITE as u64 {
            now = now + Duration::from_micros(WRITE as u64 * 1_000_000 / bytes_per_second);
            holds.note_written(WRITE, now);
        }
        (holds, now)
    }

    #[test]
    fn only_a_fast_receiver_holds_and_only_bulk_senders_and_only_briefly() {
        let sender = Route::new(0, 0, 1);
        let full = HOLD_FROM_BYTES;
        let (mut slow, now) = drained_at(HOLD_DRAIN_RATE * 9 / 10);
        assert_eq!(slow.hold(sender, full, full, now), None);

        let (mut fast, now) = drained_at(HOLD_DRAIN_RATE * 2);
        assert_eq!(fast.hold(sender, 2048, full, now), None);
        assert_eq!(fast.hold(sender, full, full, now), Some(now + HOLD));
        assert_eq!(fast.hold(sender, full, full, now + HOLD), None);
        assert_eq!([fast.release(full), fast.release(0), fast.release(0)], [None, Some(sender), None]);
    }
}
