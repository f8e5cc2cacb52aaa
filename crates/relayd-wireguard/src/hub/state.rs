//! Handshakes under way, and the links that they made.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;

use relayd_common::limits::wireguard::{
    BAD_MAC_COST, COLLISIONS, HANDSHAKES_PER_SOURCE, LINK_LIFETIME, LINKS, OFFER_LIFETIME, OFFERS,
    RETRY_WINDOW, SOURCE_BUCKETS, SWEEP,
};
use relayd_common::{Bucket, Moment, Rate, UdpPath};

use super::HubDrop;
use super::callers::Callers;

/// An initiation that was passed on.
struct Offer {
    initiator: UdpPath,
    responder: usize,
    group: usize,
    sent_home: Option<SocketAddr>,
    fanned_out: bool,
    /// Each may answer only a few times, and none can use up another's turn.
    answered_by: Vec<SocketAddr>,
    expires: Moment,
}

/// Where the data goes that one address sends to one index.
struct Link {
    to: UdpPath,
    sender: usize,
    receiver: usize,
    expires: Moment,
    /// The initiator's index, until its first data confirms the link and makes the one that leads back.
    unconfirmed: Option<u32>,
}

/// A link, or several if their indices collide.
pub(super) struct Found {
    pub to: Vec<UdpPath>,
    pub sender: usize,
    pub expires: Moment,
}

/// Strangers choose the maps' keys, so these keep the standard library's secretly seeded hash.
pub(super) struct State {
    /// Each member's last confirmed address.
    pub homes: Vec<Option<UdpPath>>,
    /// Set when a link joins another under the same key.
    pub collided: bool,
    /// Sessions that the memory budget allows.
    pub room: usize,
    callers: Vec<Callers>,
    attempts: HashMap<(SocketAddr, usize), Moment>,
    offers: HashMap<u32, Vec<Offer>>,
    links: HashMap<(SocketAddr, u32), Vec<Link>>,
    sources: Vec<Bucket>,
    source_hash: RandomState,
    strangers: Bucket,
    sweep_at: Moment,
}

impl Offer {
    fn reached(&self, address: SocketAddr, callers: &[Callers], now: Moment) -> bool {
        now < self.expires
            && (self.sent_home == Some(address) || (self.fanned_out && callers[self.group].contains(address)))
    }
}

impl State {
    pub fn new(members: usize, groups: usize) -> Self {
        let (collided, attempts, offers, links, source_hash, strangers, sweep_at) = Default::default();
        let (homes, callers) = (vec![None; members], (0..groups).map(|_| Callers::default()).collect());
        let sources = vec![Bucket::default(); SOURCE_BUCKETS];
        Self {
            homes,
            collided,
            room: usize::MAX,
            callers,
            attempts,
            offers,
            links,
            sources,
            source_hash,
            strangers,
            sweep_at,
        }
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

    /// Without this, a few addresses that know no key could use up the rate that all strangers share.
    pub fn fine(&mut self, source: SocketAddr, now: Moment) {
        self.bucket_of(source).owe(HANDSHAKES_PER_SOURCE, BAD_MAC_COST, now);
    }

    /// Forged sources share one rate, which a member at its known address does not depend on.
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
        let room = OFFERS.min(self.room);
        if self.offers.len() >= room || self.attempts.len() >= 2 * room {
            return Err(HubDrop::Full);
        }
        self.callers[group].note(from, now);
        let is_retry = self
            .attempts
            .insert((from.remote, responder), now)
            .is_some_and(|last| now.since(last) < RETRY_WINDOW);
        let home = self.homes[responder].filter(|home| home.remote != from.remote);
        let fanned_out = home.is_none() || is_retry;
        to.extend(home);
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
        let (sent_home, expires) = (home.map(|home| home.remote), now + OFFER_LIFETIME);
        offers.reserve_exact(1);
        offers.push(Offer {
            initiator: from,
            responder,
            group,
            sent_home,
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
            let (expires, unconfirmed) = (now + OFFER_LIFETIME, Some(indices[0]));
            self.link(
                (path.remote, indices[1]),
                Link { to: from, sender: initiator, receiver, expires, unconfirmed },
                now,
            )?;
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
        let links = self.links.get(&(from, index)).into_iter().flatten();
        to.extend(links.filter(|link| link.unconfirmed.is_some() && now < link.expires).map(|link| link.to));
        if to.is_empty() { Err(HubDrop::UnknownIndex) } else { self.pay(from, now) }
    }

    /// Finds the links for a data message, which confirms them.
    pub fn route_data(&mut self, from: UdpPath, index: u32, now: Moment) -> Option<Found> {
        let (links, mut ways_back) = (self.links.get_mut(&(from.remote, index))?, Vec::new());
        links.retain(|link| now < link.expires);
        for link in links.iter_mut() {
            let Some(own_index) = link.unconfirmed.take() else { continue };
            link.expires = now + LINK_LIFETIME;
            (self.homes[link.sender], self.homes[link.receiver]) = (Some(from), Some(link.to));
            let back = Link { to: from, sender: link.receiver, receiver: link.sender, ..*link };
            ways_back.push(((link.to.remote, own_index), back));
        }
        let (sender, expires) = (links.first()?.sender, links.iter().map(|link| link.expires).min()?);
        let found = Found { to: links.iter().map(|link| link.to).collect(), sender, expires };
        for (key, back) in ways_back {
            // The initiator has accepted a response, so it wants no other.
            if let Entry::Occupied(mut offers) = self.offers.entry(key.1) {
                offers.get_mut().retain(|offer| offer.initiator.remote != from.remote);
                if offers.get().is_empty() {
                    offers.remove();
                }
            }
            // Without room the session carries nothing back, and the peers make a new one.
            let _ = self.link(key, back, now);
        }
        Some(found)
    }

    fn link(&mut self, key: (SocketAddr, u32), link: Link, now: Moment) -> Result<(), HubDrop> {
        if self.links.len() >= LINKS.min(self.room.saturating_mul(2)) {
            return Err(HubDrop::Full);
        }
        let links = self.links.entry(key).or_default();
        self.collided |= !links.is_empty();
        links.retain(|old| now < old.expires && old.to.remote != link.to.remote);
        if links.len() >= COLLISIONS {
            return Err(HubDrop::Full);
        }
        links.reserve_exact(1);
        links.push(link);
        Ok(())
    }

    pub fn unlink(&mut self, member: usize) -> bool {
        self.homes[member] = None;
        let mut had_any = false;
        for links in self.links.values_mut() {
            had_any |=
                links.extract_if(.., |link| link.sender == member || link.receiver == member).count() > 0;
        }
        had_any
    }

    pub fn sessions(&self, now: Moment) -> usize {
        self.links
            .values()
            .flatten()
            .filter(|link| link.unconfirmed.is_none() && now < link.expires)
            .count()
            .div_ceil(2)
    }

    fn sweep(&mut self, now: Moment) {
        self.sweep_at = now + SWEEP;
        self.attempts.retain(|_, last| now.since(*last) < RETRY_WINDOW);
        self.offers.retain(|_, offers| offers.iter().any(|offer| now < offer.expires));
        self.links.retain(|_, links| links.iter().any(|link| now < link.expires));
        // A burst of handshakes should not cost memory for good.
        self.attempts.shrink_to(2 * self.attempts.len());
        self.offers.shrink_to(2 * self.offers.len());
        self.links.shrink_to(2 * self.links.len());
    }
}
