//! The flows that have slots in the kernel: what each may send, and what it has sent. Shards take its lock, so
//! nothing here makes a system call.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relayd_common::offload::Gso;
use relayd_common::{Moment, Reason, Volume};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{Flow, FlowKind, Leg};
use slab::Slab;

use crate::maps::{Key, Keys, Slots};

/// How often the kernel's counts are read while a rate or a quota is set.
pub(crate) const POLL_LIMITED: Duration = Duration::from_millis(20);
/// How long after the kernel last forwarded for it a side has a part of its payer's allowance.
const ACTIVE: Duration = Duration::from_secs(2);

/// What the maps still lack, by slot.
pub(crate) enum Edit {
    Install(usize, Keys),
    Remove(usize),
}

pub(crate) struct Mirror {
    slots: Slots,
    /// The datagrams from a flow's first side have the slot at twice its place, and the other side's the next.
    entries: Slab<Entry>,
    by_id: HashMap<u64, usize>,
    /// The slots that carry something, or whose flow has just closed. No other's counts can change.
    watched: BTreeSet<usize>,
    /// At most four for each entry: only a poll frees one, and the edits are taken after each poll.
    edits: Vec<Edit>,
    pub forwarded: [Volume; FlowKind::ALL.len()],
}

struct Entry {
    flow: Arc<Flow>,
    sides: [Side; 2],
    /// A packet may still be on its way to the counters, so the slots are kept for a moment.
    closed: Option<Moment>,
}

struct Side {
    /// The slot's packets and bytes when they were last counted.
    counted: (u64, u64),
    uncharged: u64,
    last_busy: Moment,
}

/// Both directions' keys, if the programs can forward the flow.
fn keys(flow: &Flow) -> Option<[Keys; 2]> {
    let [first, second] = flow.legs.each_ref();
    // Such an address does not say which link it is on.
    let is_scoped = |leg: &Leg| matches!(leg.path.remote.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local());
    let is_plain = !flow.needs_shard
        && first.path.remote != second.path.remote
        && first.path.remote.is_ipv4() == second.path.remote.is_ipv4()
        && !flow.legs.iter().any(is_scoped);
    is_plain.then(|| {
        [(first, second), (second, first)].map(|(from, to)| Keys {
            entry: Key::new(from.path.remote, from.local(), from.matches),
            exit: Key::new(to.local(), to.path.remote, from.matches),
        })
    })
}

impl Mirror {
    pub fn new(slots: Slots) -> Self {
        Self {
            slots,
            entries: Slab::new(),
            by_id: HashMap::new(),
            watched: BTreeSet::new(),
            edits: Vec::new(),
            forwarded: Default::default(),
        }
    }

    pub fn is_idle(&self) -> bool {
        self.watched.is_empty()
    }

    /// Flows of which the program has lately forwarded at least one direction.
    pub fn busy_flows(&self) -> usize {
        let open =
            self.watched.iter().map(|slot| slot / 2).filter(|&place| self.entries[place].closed.is_none());
        open.collect::<BTreeSet<_>>().len()
    }

    pub fn take_edits(&mut self) -> Vec<Edit> {
        std::mem::take(&mut self.edits)
    }

    pub fn open(&mut self, flow: &Arc<Flow>, now: Moment) {
        let place = self.entries.vacant_key();
        let Some((keys, slots)) = keys(flow).zip(self.slots.get(2 * place..2 * place + 2)) else { return };
        let sides = [0, 1].map(|side| {
            self.edits.push(Edit::Install(2 * place + side, keys[side]));
            let slot = &slots[side];
            slot.is_watched.store(0, Relaxed);
            Side {
                counted: (slot.packets.load(Relaxed), slot.bytes.load(Relaxed)),
                uncharged: 0,
                last_busy: now,
            }
        });
        self.by_id.insert(flow.id, self.entries.insert(Entry { flow: flow.clone(), sides, closed: None }));
    }

    pub fn change(&mut self, before: &Flow, after: &Arc<Flow>, now: Moment) {
        let forwarding =
            |flow: &Flow| (flow.needs_shard, flow.legs.each_ref().map(|leg| (leg.path, leg.matches)));
        match self.by_id.get(&after.id) {
            Some(&place) if forwarding(before) == forwarding(after) => {
                self.entries[place].flow = after.clone()
            }
            _ => {
                self.close(before, now);
                self.open(after, now);
            }
        }
    }

    /// The program stops at once, before the flow's keys have left the maps.
    pub fn close(&mut self, flow: &Flow, now: Moment) {
        let Some(place) = self.by_id.remove(&flow.id) else { return };
        self.entries[place].closed = Some(now);
        for slot in [2 * place, 2 * place + 1] {
            self.slots[slot].ceiling.store(0, Relaxed);
            self.edits.push(Edit::Remove(slot));
            self.watched.insert(slot);
            self.count_slot(slot, now);
        }
    }

    /// The program has a lease for this slot, and something to send. The next poll lets it.
    pub fn watch(&mut self, slot: usize, now: Moment) {
        if let Some(entry) = self.entries.get_mut(slot / 2) {
            entry.sides[slot % 2].last_busy = now;
            self.watched.insert(slot);
        }
    }

    /// Adds what the program has forwarded to the counts of flows and payers.
    pub fn count(&mut self, now: Moment) {
        for slot in self.watched.clone() {
            self.count_slot(slot, now);
        }
    }

    fn count_slot(&mut self, slot: usize, now: Moment) {
        let Entry { flow, sides, .. } = &mut self.entries[slot / 2];
        let side = &mut sides[slot % 2];
        let bytes = self.slots[slot].bytes.load(Relaxed) - side.counted.1;
        let packets = self.slots[slot].packets.load(Relaxed) - side.counted.0;
        if packets > 0 || bytes > 0 {
            side.counted = (side.counted.0 + packets, side.counted.1 + bytes);
            side.uncharged += bytes;
            side.last_busy = now;
            flow.record(slot % 2, packets, bytes, now);
            self.forwarded[flow.kind.index()].add(packets, bytes);
        }
    }

    /// Counts, charges the payers, and renews the allowances of the watched slots.
    pub fn poll(&mut self, limiter: Option<&Limiter>, trains: Gso, now: Moment) {
        self.count(now);
        // For each payer, what it may still send and how many slots share that.
        let mut allowances = HashMap::new();
        for &slot in &self.watched {
            let Entry { flow, sides, closed } = &mut self.entries[slot / 2];
            let (payer, bytes) = (&flow.legs[slot % 2].payer, std::mem::take(&mut sides[slot % 2].uncharged));
            if let Some(limiter) = limiter {
                let (left, sharers) = allowances.entry(Arc::as_ptr(payer)).or_insert((0, 0));
                *left = limiter.settle(payer, bytes, now);
                *sharers += u64::from(closed.is_none());
            }
        }
        let mut ended = Vec::new();
        self.watched.retain(|&number| {
            let (entry, slot) = (&self.entries[number / 2], &self.slots[number]);
            let side = &entry.sides[number % 2];
            if let Some(closed) = entry.closed {
                let is_over = now.since(closed) >= POLL_LIMITED;
                ended.extend(is_over.then_some(number / 2));
                return !is_over;
            }
            if now.since(side.last_busy) >= ACTIVE {
                // One more poll counts what was on its way when the ceiling fell.
                let is_over = slot.ceiling.swap(0, Relaxed) == 0;
                slot.is_watched.store((!is_over).into(), Relaxed);
                return !is_over;
            }
            let allowance = allowances.get(&Arc::as_ptr(&entry.flow.legs[number % 2].payer));
            let allowance = allowance.map_or(u64::MAX, |(left, sharers)| left / sharers);
            slot.trains.store(trains as u64, Relaxed);
            slot.ceiling.store(side.counted.1.saturating_add(allowance), Relaxed);
            true
        });
        for place in ended {
            self.entries.try_remove(place);
        }
    }

    /// Ends all forwarding, and charges for the last of it.
    pub fn stop(&mut self, limiter: Option<&Limiter>, now: Moment) {
        let open: Vec<_> = self.entries.iter().map(|(_, entry)| entry.flow.clone()).collect();
        for flow in open {
            self.close(&flow, now);
        }
        self.poll(limiter, Gso::Off, now);
    }
}
