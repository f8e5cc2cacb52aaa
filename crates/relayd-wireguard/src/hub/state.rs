//! Handshakes under way, and the rates that limit them.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::limits::problems::RECENT;
use relayd_common::limits::wireguard::{HANDSHAKES_PER_SOURCE, OFFER_LIFETIME};
use relayd_common::{Bucket, Moment, Rate, UdpPath};

use super::HubDrop;
use super::sessions::{COLLISIONS, DataRoute, HalfSession, Sessions, Stage};

/// Between a forwarded port's checks for idle clients, and the hub's for old handshakes and links.
pub const SWEEP: Duration = Duration::from_secs(5);
/// Buckets that the sources of handshakes are hashed into.
const SOURCE_BUCKETS: usize = 4096;
/// How many messages an initiation that is for no member counts as.
const BAD_MAC_COST: u64 = 100;
/// Addresses of one group that recently sent a valid initiation.
pub(super) const CALLERS: usize = 128;
/// Those of them from one IP address.
const CALLERS_PER_IP: usize = 64;
/// What counts as recent.
const CALLER_LIFETIME: Duration = Duration::from_secs(30);
/// Copies of initiations to one group's callers.
const FAN_OUT: Rate = Rate::new(2000, 20_000);
/// An initiation from the same address for the same member within this time is a retry.
const RETRY_WINDOW: Duration = Duration::from_secs(20);
/// Retries that are all copied to the group.
const EAGER_RETRIES: u32 = 6;
/// The first and the longest pause between copies after those.
const FAN_OUT_PAUSE: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(60)];
/// Addresses that a member may have moved to, because its data came from there.
const ROAM_CANDIDATES: usize = 4;
/// Initiations that wait for a response.
const OFFERS: usize = 32_768;

/// An initiation that was passed on.
struct Offer {
    initiator: UdpPath,
    responder: usize,
    group: usize,
    /// The member's home, and the addresses that it may have moved to.
    sent_to: Vec<SocketAddr>,
    fanned_out: bool,
    /// The sources of its responses. The limit is per source, so that none can use up another's.
    answered_by: Vec<SocketAddr>,
    expires: Moment,
}

/// Strangers choose the maps' keys, so these keep the standard library's secretly seeded hash.
pub(super) struct State {
    /// Each member's last confirmed address.
    pub homes: Vec<Option<UdpPath>>,
    /// For each member, the newest first: other addresses from which data with one of its indices has come. Anyone
    /// on its path can send that, so they only get a copy of its next initiations.
    candidates: Vec<Vec<UdpPath>>,
    /// For each member, the first and the latest initiation that it has not answered.
    pub calls: Vec<Option<[Moment; 2]>>,
    pub sessions: Sessions,
    callers: Vec<Callers>,
    attempts: HashMap<(SocketAddr, usize), Attempt>,
    offers: HashMap<u32, Vec<Offer>>,
    sources: Vec<Bucket>,
    source_hash: RandomState,
    strangers: Bucket,
    sweep_at: Moment,
}

impl Offer {
    fn reached(&self, address: SocketAddr, callers: &[Callers], now: Moment) -> bool {
        now < self.expires
            && (self.sent_to.contains(&address) || (self.fanned_out && callers[self.group].contains(address)))
    }
}

impl State {
    pub fn new() -> Self {
        Self {
            homes: Vec::new(),
            candidates: Vec::new(),
            calls: Vec::new(),
            sessions: Sessions::new(),
            callers: Vec::new(),
            attempts: HashMap::new(),
            offers: HashMap::new(),
            sources: vec![Bucket::default(); SOURCE_BUCKETS],
            source_hash: RandomState::new(),
            strangers: Bucket::default(),
            sweep_at: Moment::START,
        }
    }

    /// Makes room for these numbers.
    pub fn grow(&mut self, member: usize, group: usize) {
        self.homes.resize(self.homes.len().max(member + 1), None);
        self.candidates.resize(self.homes.len(), Vec::new());
        self.calls.resize(self.homes.len(), None);
        self.callers.resize_with(self.callers.len().max(group + 1), Callers::default);
    }

    /// Forgets who has called in a group that is gone.
    pub fn clear_group(&mut self, group: usize) {
        self.callers[group] = Callers::default();
    }

    fn pay(&mut self, source: SocketAddr, now: Moment) -> Result<(), HubDrop> {
        if now >= self.sweep_at {
            self.sweep(now);
        }
        self.bucket_of(source).take(HANDSHAKES_PER_SOURCE, now).then_some(()).ok_or(HubDrop::HandshakeRate)
    }

    fn bucket_of(&mut self, source: SocketAddr) -> &mut Bucket {
        &mut self.sources
            [self.source_hash.hash_one(relayd_common::network(&source)) as usize % SOURCE_BUCKETS]
    }

    /// Charges for a bad MAC. Without this, a few addresses that know no key could use up the rate that all strangers share.
    pub fn penalize(&mut self, source: SocketAddr, now: Moment) {
        self.bucket_of(source).owe(HANDSHAKES_PER_SOURCE, BAD_MAC_COST, now);
    }

    /// Unknown sources, which may be forged, share one rate. A member at its confirmed address is exempt from it.
    pub fn pay_for_initiation(
        &mut self,
        source: SocketAddr,
        stranger_rate: Rate,
        now: Moment,
    ) -> Result<(), HubDrop> {
        self.pay(source, now)?;
        let is_known = self.homes.iter().flatten().any(|home| home.remote == source);
        (is_known || self.strangers.take(stranger_rate, now)).then_some(()).ok_or(HubDrop::HandshakeRate)
    }

    pub fn pay_for_response(&mut self, source: SocketAddr, index: u32, now: Moment) -> Result<(), HubDrop> {
        let mut offers = self.offers.get(&index).into_iter().flatten();
        offers.find(|offer| offer.reached(source, &self.callers, now)).ok_or(HubDrop::UnknownIndex)?;
        self.pay(source, now)
    }

    pub fn initiate(
        &mut self,
        from: UdpPath,
        index: u32,
        responder: usize,
        group: usize,
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        let room = OFFERS.min(self.sessions.room);
        if self.offers.len() >= room || self.attempts.len() >= 2 * room {
            return Err(HubDrop::Full);
        }
        self.callers[group].note(from, now);
        let attempt = self.attempts.entry((from.remote, responder)).or_default();
        let is_retry = attempt.note(now);
        let run = self.calls[responder].filter(|&[_, latest]| now.since(latest) < RECENT);
        self.calls[responder] = Some([run.map_or(now, |[first, _]| first), now]);
        let home = self.homes[responder].filter(|home| home.remote != from.remote);
        let fanned_out = (home.is_none() || is_retry) && attempt.may_fan_out(now);
        to.extend(home);
        to.extend(self.candidates[responder].iter().filter(|path| path.remote != from.remote));
        let sent_to = to.iter().map(|path| path.remote).collect();
        if fanned_out {
            self.callers[group].fan_out(from.remote, now, to);
        }
        if to.is_empty() {
            return Err(HubDrop::MemberAbsent);
        }

        let offers = self.offers.entry(index).or_default();
        offers.retain(|offer| {
            now < offer.expires && (offer.initiator.remote, offer.responder) != (from.remote, responder)
        });
        if offers.len() >= COLLISIONS {
            return Err(HubDrop::Full);
        }
        let expires = now + OFFER_LIFETIME;
        offers.reserve_exact(1);
        offers.push(Offer {
            initiator: from,
            responder,
            group,
            sent_to,
            fanned_out,
            answered_by: Vec::new(),
            expires,
        });
        Ok(())
    }

    /// `indices` are the initiator's and the responder's.
    pub fn respond(
        &mut self,
        from: UdpPath,
        indices: [u32; 2],
        initiator: usize,
        group: usize,
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        let mut responders = Vec::new();
        for offer in self.offers.get_mut(&indices[0]).into_iter().flatten() {
            let has_a_turn =
                offer.answered_by.iter().filter(|&&address| address == from.remote).count() < COLLISIONS;
            if offer.group == group && has_a_turn && offer.reached(from.remote, &self.callers, now) {
                offer.answered_by.push(from.remote);
                responders.push((offer.initiator, offer.responder));
            }
        }
        for &(path, receiver) in &responders {
            let stage = Stage::Unconfirmed { initiator_index: indices[0] };
            let half =
                HalfSession { to: from, sender: initiator, receiver, expires: now + OFFER_LIFETIME, stage };
            self.sessions.insert((path.remote, indices[1]), half, now)?;
            to.push(path);
        }
        if to.is_empty() { Err(HubDrop::BadMac) } else { Ok(()) }
    }

    /// A cookie reply answers an initiation or a response, and confirms nothing.
    pub fn route_cookie(
        &mut self,
        from: SocketAddr,
        index: u32,
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        let offers = self.offers.get(&index).into_iter().flatten();
        to.extend(
            offers.filter(|offer| offer.reached(from, &self.callers, now)).map(|offer| offer.initiator),
        );
        to.extend(self.sessions.unconfirmed((from, index), now));
        if to.is_empty() { Err(HubDrop::UnknownIndex) } else { self.pay(from, now) }
    }

    /// Routes a data message, which confirms the sessions that it belongs to.
    pub fn route_data(&mut self, from: UdpPath, index: u32, now: Moment) -> Option<DataRoute> {
        let route = self.sessions.route(from, index, now, |half, initiator_index| {
            for member in [half.sender, half.receiver] {
                self.candidates[member].clear();
                self.calls[member] = None;
            }
            self.attempts.entry((from.remote, half.receiver)).and_modify(Attempt::succeed);
            self.homes[half.sender] = Some(from);
            self.homes[half.receiver] = Some(half.to);
            // The initiator has accepted a response, so it wants no other.
            if let Entry::Occupied(mut offers) = self.offers.entry(initiator_index) {
                offers.get_mut().retain(|offer| offer.initiator.remote != from.remote);
                if offers.get().is_empty() {
                    offers.remove();
                }
            }
        });
        match &route {
            Some(route) => {
                let home = self.homes[route.sender].as_mut().filter(|home| home.remote == from.remote);
                if let Some(home) = home {
                    *home = from;
                }
            }
            None => self.note_candidate(from, index, now),
        }
        route
    }

    /// An idle member that has moved sends only keep-alives, and so never calls.
    fn note_candidate(&mut self, from: UdpPath, index: u32, now: Moment) {
        for member in self.sessions.senders_to(index, now) {
            let candidates = &mut self.candidates[member];
            if self.homes[member].is_none_or(|home| home.remote != from.remote) {
                candidates.retain(|known| known.remote != from.remote);
                candidates.insert(0, from);
                candidates.truncate(ROAM_CANDIDATES);
            }
        }
    }

    pub fn disconnect(&mut self, member: usize) -> bool {
        self.homes[member] = None;
        self.calls[member] = None;
        self.candidates[member].clear();
        for offers in self.offers.values_mut() {
            offers.retain(|offer| offer.responder != member);
        }
        self.sessions.disconnect(member)
    }

    pub fn sweep(&mut self, now: Moment) {
        self.sweep_at = now + SWEEP;
        self.attempts.retain(|_, attempt| attempt.is_current(now));
        self.offers.retain(|_, offers| offers.iter().any(|offer| now < offer.expires));
        self.sessions.expire(now);
        // A burst of handshakes should not cost memory for good.
        self.attempts.shrink_to(2 * self.attempts.len());
        self.offers.shrink_to(2 * self.offers.len());
    }
}

/// One address's run of initiations for one member. With a keep-alive set, WireGuard calls an absent peer for ever.
#[derive(Default)]
pub(super) struct Attempt {
    last: Option<Moment>,
    fan_outs: u32,
    next_fan_out: Moment,
}

impl Attempt {
    pub fn is_current(&self, now: Moment) -> bool {
        self.last.is_some_and(|last| now.since(last) < RETRY_WINDOW)
    }

    /// Notes an initiation, and says whether it is a retry.
    pub fn note(&mut self, now: Moment) -> bool {
        let is_retry = self.is_current(now);
        if !is_retry {
            self.succeed();
        }
        self.last = Some(now);
        is_retry
    }

    /// Whether this one may be copied to the group. A member that comes back calls by itself, so it loses nothing.
    pub fn may_fan_out(&mut self, now: Moment) -> bool {
        if now < self.next_fan_out {
            return false;
        }
        self.fan_outs = self.fan_outs.saturating_add(1);
        if let Some(doublings) = self.fan_outs.checked_sub(EAGER_RETRIES) {
            let [first, longest] = FAN_OUT_PAUSE;
            self.next_fan_out = now + (first * (1 << doublings.min(8))).min(longest);
        }
        true
    }

    pub fn succeed(&mut self) {
        self.fan_outs = 0;
        self.next_fan_out = Moment::START;
    }
}

/// The addresses that recently sent a valid initiation within one group. A member that has moved, or has never
/// been seen, is among them, because its keep-alive makes it call.
#[derive(Default)]
pub(super) struct Callers {
    /// The newest first.
    recent: VecDeque<(UdpPath, Moment)>,
    copies: Bucket,
}

impl Callers {
    pub fn note(&mut self, caller: UdpPath, now: Moment) {
        self.recent.retain(|(known, at)| known.remote != caller.remote && now.since(*at) < CALLER_LIFETIME);
        let is_neighbour = |(known, _): &(UdpPath, Moment)| {
            relayd_common::network(&known.remote) == relayd_common::network(&caller.remote)
        };
        if self.recent.iter().filter(|known| is_neighbour(known)).count() >= CALLERS_PER_IP {
            let oldest = self.recent.iter().rposition(is_neighbour);
            oldest.and_then(|place| self.recent.remove(place));
        }
        self.recent.truncate(CALLERS - 1);
        self.recent.push_front((caller, now));
    }

    pub fn contains(&self, address: SocketAddr) -> bool {
        self.recent.iter().any(|(known, _)| known.remote == address)
    }

    /// Appends the callers to `to`, within the fan-out rate, except for `from` and the addresses already there.
    pub fn fan_out(&mut self, from: SocketAddr, now: Moment, to: &mut Vec<UdpPath>) {
        let taken: Vec<_> = to.iter().map(|path| path.remote).chain([from]).collect();
        let others = self.recent.iter().map(|(path, _)| *path).filter(|path| !taken.contains(&path.remote));
        to.extend(others.take_while(|_| self.copies.take(FAN_OUT, now)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_retries_is_copied_about_once_a_minute() {
        let mut attempt = Attempt::default();
        let is_copied = |second: &u64| {
            let now = Moment::from_micros(second * 1_000_000);
            attempt.note(now);
            attempt.may_fan_out(now)
        };
        let copied: Vec<_> = (0..3600).step_by(5).filter(is_copied).collect();
        assert_eq!(copied[..10], [0, 5, 10, 15, 20, 25, 35, 55, 95, 155]);
        assert_eq!(copied.len(), 67);
    }
}
