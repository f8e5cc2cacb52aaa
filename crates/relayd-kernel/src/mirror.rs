//! The program's copy of the open flows.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::kernel::{ACTIVE, DETOUR, LEASE, POLL_LIMITED};
use relayd_common::{Moment, Reason, Volume};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{Flow, FlowKind, Leg, Match};
use slab::Slab;

use crate::abi::{Key, Route, Slot, Tuple};
use crate::netlink::{Interface, Netlink};
use crate::program::Maps;
use crate::slots::monotonic_nanos;

/// `bpf_map_update_elem`'s flag: another flow's entry is never replaced.
const NO_EXIST: u64 = 1;

pub(crate) struct Mirror {
    maps: Maps,
    pub netlink: Netlink,
    pub interfaces: BTreeMap<u32, Interface>,
    /// For each port that the program looks at, the address that it is bound to and how many hold it.
    ports: HashMap<u16, (Option<IpAddr>, usize)>,
    /// An entry's place gives its two slots.
    entries: Slab<Entry>,
    by_id: HashMap<u64, usize>,
    /// Whether a rate or a quota was set at the last poll.
    is_limited: bool,
    pub forwarded: [Volume; FlowKind::ALL.len()],
}

struct Entry {
    flow: Arc<Flow>,
    sides: [Side; 2],
    /// A packet may still be on its way to the counters, so the slots are kept for a moment.
    closed: Option<Moment>,
    next_detour: Moment,
}

struct Side {
    remote: SocketAddr,
    local: SocketAddr,
    key: Key,
    /// The program has seen this side's datagrams with the addresses that the shard saw. So no NAT on this host
    /// stands in between, and datagrams to it may skip netfilter.
    is_untranslated: bool,
    /// Where its datagrams go, while the program has that.
    route: Option<Route>,
    /// The slot's packets and bytes when they were last counted.
    counted: (u64, u64),
    uncharged: u64,
}

impl Mirror {
    pub fn new(maps: Maps, netlink: Netlink) -> Self {
        Self {
            maps,
            netlink,
            interfaces: BTreeMap::new(),
            ports: HashMap::new(),
            entries: Slab::new(),
            by_id: HashMap::new(),
            is_limited: true,
            forwarded: Default::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every entry's place is below this.
    pub fn places(&self) -> usize {
        self.entries.capacity()
    }

    /// Flows of which the program forwards at least one direction.
    pub fn routed(&self) -> usize {
        self.entries.iter().filter(|(_, entry)| entry.sides.iter().any(|side| side.route.is_some())).count()
    }

    pub fn hold_port(&mut self, port: u16, bound: Option<IpAddr>, matches: Match) {
        let (_, holders) = self.ports.entry(port).or_insert((bound, 0));
        if *holders == 0 {
            // Without the entry the port's datagrams stay with the shard.
            let _ = self.maps.ports.set(port, Some(matches));
        }
        *holders += 1;
    }

    pub fn release_port(&mut self, port: u16) {
        let Some((_, holders)) = self.ports.get_mut(&port) else { return };
        *holders -= 1;
        if *holders == 0 {
            self.ports.remove(&port);
            let _ = self.maps.ports.set(port, None);
        }
    }

    pub fn open(&mut self, flow: &Arc<Flow>, now: Moment) {
        let place = self.entries.vacant_key();
        let [first, second] = flow.legs.each_ref().map(|leg| leg.path.remote);
        let is_plain = !flow.is_ambiguous && first != second && first.is_ipv4() == second.is_ipv4();
        let sides = [0, 1].map(|side| self.side(&flow.legs[side], self.maps.slots.get(2 * place + side)?));
        let (true, [Some(first), Some(second)]) = (is_plain, sides) else { return };
        flow.legs.iter().for_each(|leg| self.hold_port(leg.port, None, leg.matches));
        let entry =
            Entry { flow: flow.clone(), sides: [first, second], closed: None, next_detour: now + DETOUR };
        for slot in &self.maps.slots[2 * place..][..2] {
            slot.ceiling.store(if self.is_limited { 0 } else { u64::MAX }, Relaxed);
            slot.until.store(entry.lease(now, monotonic_nanos()), Relaxed);
            slot.detour.store(0, Relaxed);
        }
        self.by_id.insert(flow.id, self.entries.insert(entry));
        self.find_routes(place);
    }

    fn side(&self, leg: &Leg, slot: &Slot) -> Option<Side> {
        let local = SocketAddr::new(leg.path.local.or_else(|| self.ports.get(&leg.port)?.0)?, leg.port);
        // Such an address does not say which link it is on.
        if matches!(leg.path.remote.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return None;
        }
        Some(Side {
            remote: leg.path.remote,
            local,
            key: Key::new(Tuple::new(leg.path.remote, local), leg.matches),
            is_untranslated: false,
            route: None,
            counted: (slot.packets.load(Relaxed), slot.bytes.load(Relaxed)),
            uncharged: 0,
        })
    }

    pub fn change(&mut self, before: &Flow, after: &Arc<Flow>, now: Moment) {
        let forwarding =
            |flow: &Flow| (flow.is_ambiguous, flow.legs.each_ref().map(|leg| (leg.path, leg.matches)));
        let entry = self.by_id.get(&after.id).map(|&place| &mut self.entries[place]);
        if let Some(entry) = entry.filter(|_| forwarding(before) == forwarding(after)) {
            entry.flow = after.clone();
            return;
        }
        // A side that stays has shown that it is untranslated, and may not send again soon.
        let proven = self.close(before, now);
        self.open(after, now);
        if let Some(&place) = self.by_id.get(&after.id) {
            self.entries[place]
                .sides
                .iter_mut()
                .for_each(|side| side.is_untranslated |= proven.contains(&side.key));
            self.find_routes(place);
        }
    }

    /// Returns the keys of its untranslated sides.
    pub fn close(&mut self, flow: &Flow, now: Moment) -> Vec<Key> {
        let Some(place) = self.by_id.remove(&flow.id) else { return Vec::new() };
        let entry = &mut self.entries[place];
        entry.closed = Some(now);
        for (side, slot) in entry.sides.iter_mut().zip(&self.maps.slots[2 * place..]) {
            slot.until.store(0, Relaxed);
            if side.route.take().is_some() {
                let _ = self.maps.routes.remove(&side.key);
            }
        }
        entry.count(&self.maps.slots[2 * place..], &self.forwarded, now);
        let proven = entry.sides.iter().filter(|side| side.is_untranslated).map(|side| side.key).collect();
        flow.legs.iter().for_each(|leg| self.release_port(leg.port));
        proven
    }

    /// Whether a flow has carried something lately. Only then can its path's MTU have changed, or a side be proven.
    pub fn is_active(&self, place: usize, now: Moment) -> bool {
        self.entries.get(place).is_some_and(|entry| (0..2).any(|side| entry.is_active(side, now)))
    }

    /// Gives the program each direction of a flow that has a plain way out now, and takes any other away.
    pub fn find_routes(&mut self, place: usize) {
        let Some(entry) = self.entries.get_mut(place).filter(|entry| entry.closed.is_none()) else { return };
        for from in 0..2 {
            let to = &mut entry.sides[1 - from];
            to.is_untranslated =
                to.is_untranslated || self.maps.seen.get(&Tuple::new(to.remote, to.local), 0).is_ok();
            let exit = to.is_untranslated.then(|| self.netlink.exit(to.local, to.remote)).flatten();
            let route = exit.and_then(|exit| {
                Some(Route {
                    tuple: Tuple::new(to.local, to.remote),
                    next_hop: exit.next_hop.into(),
                    interface: exit.interface,
                    mtu: self.interfaces.get(&exit.interface)?.mtu.min(exit.mtu.unwrap_or(u32::MAX)),
                    slot: (2 * place + from) as u32,
                })
            });
            let side = &mut entry.sides[from];
            if side.route != route {
                let flags = if side.route.is_some() { 0 } else { NO_EXIST };
                let installed = route.filter(|route| self.maps.routes.insert(side.key, route, flags).is_ok());
                if std::mem::replace(&mut side.route, installed).is_some() && installed.is_none() {
                    let _ = self.maps.routes.remove(&side.key);
                }
            }
        }
    }

    /// Adds what the program has forwarded to the counts of flows and payers.
    pub fn count(&mut self, now: Moment) {
        for (place, entry) in &mut self.entries {
            entry.count(&self.maps.slots[2 * place..], &self.forwarded, now);
        }
    }

    /// Counts, charges the payers, and renews every lease and allowance.
    pub fn poll(&mut self, limiter: Option<&Limiter>, now: Moment) {
        self.count(now);
        self.is_limited = limiter.is_some();
        // For each payer, what it may still send and how many legs share that.
        let mut allowances = HashMap::new();
        for (_, entry) in &mut self.entries {
            for side in 0..2 {
                let bytes = std::mem::take(&mut entry.sides[side].uncharged);
                let payer = &entry.flow.legs[side].payer;
                if let Some(limiter) = limiter.filter(|_| bytes > 0 || entry.is_active(side, now)) {
                    let (left, legs) = allowances.entry(Arc::as_ptr(payer)).or_insert((0, 0));
                    *left = limiter.settle(payer, bytes, now);
                    *legs += 1;
                }
            }
        }
        self.entries.retain(|_, entry| entry.closed.is_none_or(|closed| now.since(closed) < POLL_LIMITED));
        let nanos = monotonic_nanos();
        for (place, entry) in self.entries.iter_mut().filter(|(_, entry)| entry.closed.is_none()) {
            // A stateful firewall lets a target's datagrams in only while conntrack knows the flow.
            let is_detour_due = entry.flow.kind == FlowKind::Forward && now >= entry.next_detour;
            if is_detour_due {
                entry.next_detour = now + DETOUR;
            }
            for (side, slot) in self.maps.slots[2 * place..][..2].iter().enumerate() {
                let allowance = match allowances.get(&Arc::as_ptr(&entry.flow.legs[side].payer)) {
                    _ if !self.is_limited => u64::MAX,
                    Some((left, legs)) if entry.is_active(side, now) => left / legs,
                    _ => 0,
                };
                slot.ceiling.store(entry.sides[side].counted.1.saturating_add(allowance), Relaxed);
                slot.until.store(entry.lease(now, nanos), Relaxed);
                if is_detour_due {
                    slot.detour.store(1, Relaxed);
                }
            }
        }
    }
}

impl Entry {
    fn is_active(&self, side: usize, now: Moment) -> bool {
        now.since(self.flow.activity.last_seen(side)) < ACTIVE
    }

    /// `nanos` is `now` on the program's clock.
    fn lease(&self, now: Moment, nanos: u64) -> u64 {
        nanos + self.flow.expires.map_or(LEASE, |expires| expires.since(now).min(LEASE)).as_nanos() as u64
    }

    fn count(&mut self, slots: &[Slot], forwarded: &[Volume], now: Moment) {
        for (number, (side, slot)) in self.sides.iter_mut().zip(slots).enumerate() {
            let total_bytes = slot.bytes.load(Relaxed);
            let total_packets = slot.packets.load(Relaxed);
            let packets = total_packets - side.counted.0;
            let bytes = total_bytes - side.counted.1;
            if packets > 0 || bytes > 0 {
                side.counted = (total_packets, total_bytes);
                side.uncharged += bytes;
                // The program records only what it passes up, and has matched these against the shard's addresses.
                side.is_untranslated = true;
                self.flow.record(number, packets, bytes, now);
                forwarded[self.flow.kind.index()].add(packets, bytes);
            }
        }
    }
}
