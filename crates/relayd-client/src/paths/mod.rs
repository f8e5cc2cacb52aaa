//! Chooses between UDP and DERP, and among the relays, for every peer. It touches no socket and no clock.
//!
//! A [`peer`] starts on DERP, at the relay of its [`meeting`]. While its [`traffic`] keeps it busy, the two exchange a
//! [`message`] or two, and bind and probe an [`endpoint`]. Payloads take that for as long as probes return, unless DERP is faster.

mod endpoint;
mod local;
mod meeting;
mod message;
mod peer;
mod traffic;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::limits::client::PEERS;
use relayd_common::{Bucket, Moment, Rate};
use relayd_steering::Way;
use relayd_wire::allocation::Response;
use relayd_wire::disco;
use relayd_wire::geneve::{Header, PROTOCOL_DISCO, PROTOCOL_WIREGUARD};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

use self::endpoint::EndpointAddr;
use self::local::{Local, Login};
pub(crate) use self::local::{Output, Relays, Transport};
use self::message::{Message, Opened, claimed_author};
use self::peer::Peer;
use crate::status::{Path, PeerStatus};

/// How long a peer is remembered after the last datagram to or from it.
const PEER_IDLE: Duration = Duration::from_secs(120);
/// New peers, each of which costs a key agreement. The caller and strangers each have this rate.
const NEW_PEERS: Rate = Rate::new(200, PEERS as u64);

/// Where a payload goes: to an endpoint, or else to these relays over DERP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Route {
    pub udp: Option<EndpointAddr>,
    pub relays: Relays,
}

pub(crate) struct Paths {
    local: Local,
    peers: HashMap<NodeKey, Peer>,
    /// The peer that has proved its key at each endpoint address.
    senders: HashMap<EndpointAddr, NodeKey>,
    /// Limit the new peers that the caller sends to, and those that write first.
    new_outbound: Bucket,
    new_inbound: Bucket,
}

impl Paths {
    pub fn new(node: SecretKey, transport: Transport, relays: usize) -> Self {
        let logins = (0..relays).map(|_| None).collect();
        let disco = SecretKey::generate();
        Self {
            local: Local { node, disco, transport, logins, busy_until: Moment::START, output: Vec::new() },
            peers: HashMap::new(),
            senders: HashMap::new(),
            new_outbound: Bucket::default(),
            new_inbound: Bucket::default(),
        }
    }

    pub fn take_output(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.local.output)
    }

    /// Whether [`Self::tick`] has more to do than to forget peers.
    pub fn is_busy(&self, now: Moment) -> bool {
        now < self.local.busy_until
    }

    pub fn status(&self, peer: &NodeKey, now: Moment) -> PeerStatus {
        let peer = self.peers.get(peer);
        let on_udp = peer.filter(|peer| peer.addr_for(0, now).is_some());
        PeerStatus {
            path: match on_udp {
                Some(_) => Path::Udp,
                None if self.local.is_connected() => Path::Derp,
                None => Path::Disconnected,
            },
            is_steered: on_udp.is_some_and(|peer| peer.traffic.way == Way::Bridged),
            relay: peer.and_then(|peer| peer.meeting.relay()),
            round_trip: on_udp.and_then(Peer::round_trips).map(|times| times.latest),
            dropped: 0,
        }
    }

    pub fn logged_in(&mut self, relay: usize, server: NodeKey, allocator: Option<DiscoKey>, now: Moment) {
        let allocator = allocator.map(|key| (key, self.local.disco.shared_with(key.as_bytes())));
        self.local.logins[relay] = Some(Login { server, allocator });
        for peer in self.peers.values_mut() {
            peer.reset_backoff(&self.local, now);
        }
    }

    /// Endpoints stay, because they do not need DERP.
    pub fn logged_out(&mut self, relay: usize) {
        self.local.logins[relay] = None;
    }

    /// This host is on another network, or has been asleep.
    pub fn moved(&mut self, now: Moment) {
        for peer in self.peers.values_mut() {
            peer.moved(now);
        }
    }

    /// Says whether it is still busy.
    pub fn tick(&mut self, now: Moment) -> bool {
        self.peers.retain(|_, peer| now.since(peer.active) < PEER_IDLE);
        for peer in self.peers.values_mut() {
            peer.poll(&mut self.local, now);
            peer.steer(&self.local, now);
        }
        self.senders.retain(|&addr, key| self.peers.get(key).is_some_and(|peer| peer.is_bound_to(addr)));
        self.is_busy(now)
    }

    /// Where the caller's payload of this size goes.
    pub fn route(&mut self, to: NodeKey, size: usize, now: Moment) -> Route {
        if let Some(peer) = self.peers.get_mut(&to) {
            let udp = peer.route(size, &mut self.local, now);
            return Route { udp, relays: peer.meeting.relays(&self.local, now) };
        }
        if let Some(relay) =
            self.local.logins.iter().position(|it| it.as_ref().is_some_and(|it| it.server == to))
        {
            return Route { udp: None, relays: Relays::one(relay) };
        }
        if self.choose(to, now) {
            return self.route(to, size, now);
        }
        Route { udp: None, relays: self.local.every_relay() }
    }

    /// Adds a peer that the caller sends to, and says whether it could.
    fn choose(&mut self, key: NodeKey, now: Moment) -> bool {
        if !self.local.has_choice()
            || key == self.local.node.node_key()
            || !self.new_outbound.take(NEW_PEERS, now)
        {
            return false;
        }
        if self.peers.len() >= PEERS {
            let strangers = self.peers.iter().filter(|(_, peer)| !peer.chosen);
            let Some((&stalest, _)) = strangers.min_by_key(|(_, peer)| peer.active) else { return false };
            self.peers.remove(&stalest);
        }
        self.peers.insert(key, Peer::new(key, self.local.node.shared_with(key.as_bytes()), now));
        true
    }

    /// Says whether a packet that came over DERP is for the caller.
    pub fn on_derp(&mut self, relay: usize, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        let is_payload =
            !self.take_response(relay, from, packet, now) && !self.take_message(relay, from, packet, now);
        if is_payload && let Some(peer) = self.peers.get_mut(&from) {
            peer.meeting.on_heard(relay, &self.local, now);
            peer.on_payload(packet.len(), false, &mut self.local, now);
        }
        is_payload
    }

    fn take_response(&mut self, relay: usize, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        let Some((login, (sender, sealed))) = self.local.login(relay).zip(disco::split(packet)) else {
            return false;
        };
        let Some((_, shared)) =
            login.allocator.as_ref().filter(|(key, _)| (from, sender) == (login.server, *key))
        else {
            return false;
        };
        if let Some(response) = shared.open(sealed).as_deref().and_then(Response::parse) {
            for peer in self.peers.values_mut() {
                peer.on_response(relay, &response, &mut self.local, now);
            }
        }
        true
    }

    fn take_message(&mut self, relay: usize, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        // A plain DERP peer that echoes sends this client's own messages back.
        if !claimed_author(packet)
            .is_some_and(|author| author == from || author == self.local.node.node_key())
        {
            return false;
        }
        if let Some(peer) = self.peers.get_mut(&from) {
            let Some(opened) = Message::open(packet, &from, &peer.shared) else { return false };
            if let Opened::Message(message) = opened {
                peer.on_message(relay, message, &mut self.local, now);
            }
            return true;
        }
        if !self.new_inbound.take(NEW_PEERS, now) {
            return true;
        }
        let shared = self.local.node.shared_with(from.as_bytes());
        let Some(opened) = Message::open(packet, &from, &shared) else { return false };
        if let Opened::Message(hello @ Message::Hello { .. }) = opened
            && self.local.has_choice()
            && self.peers.len() < PEERS
        {
            self.peers.entry(from).or_insert(Peer::new(from, shared, now)).on_message(
                relay,
                hello,
                &mut self.local,
                now,
            );
        }
        true
    }

    /// The sender and payload of a datagram, if it is for the caller.
    pub fn on_udp<'d>(
        &mut self,
        source: SocketAddr,
        datagram: &'d [u8],
        now: Moment,
    ) -> Option<(NodeKey, &'d [u8])> {
        let (header, body) = Header::parse(datagram)?;
        let addr = EndpointAddr { address: source, vni: header.vni };
        match (header.control, header.protocol) {
            (false, PROTOCOL_WIREGUARD) => {
                let from = *self.senders.get(&addr)?;
                self.peers.get_mut(&from)?.on_payload(body.len(), true, &mut self.local, now);
                return Some((from, body));
            }
            (false, PROTOCOL_DISCO) => {
                let from = claimed_author(body)?;
                let peer = self.peers.get_mut(&from).filter(|peer| peer.is_bound_to(addr))?;
                if let Opened::Message(message) = Message::open(body, &from, &peer.shared)? {
                    self.senders.insert(addr, from);
                    peer.on_probe(addr, &message, body.len(), &mut self.local, now);
                }
            }
            (true, PROTOCOL_DISCO) => {
                for peer in self.peers.values_mut() {
                    peer.on_challenge(addr, datagram, &mut self.local, now);
                }
            }
            _ => {}
        }
        None
    }
}

#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;
