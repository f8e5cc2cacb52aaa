//! Chooses between UDP and DERP for every peer. It touches no socket and no clock.

mod endpoint;
mod message;
mod peer;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::limits::client::PEERS;
use relayd_common::{Bucket, Moment, Rate};
use relayd_wire::allocation::Response;
use relayd_wire::disco;
use relayd_wire::geneve::{Header, PROTOCOL_DISCO, PROTOCOL_WIREGUARD};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

pub(crate) use self::endpoint::Output;
use self::endpoint::{Allocator, EndpointAddr, Local};
use self::message::{Message, Opened, claimed_author};
use self::peer::Peer;

/// How long a peer is remembered after the last datagram to or from it.
const PEER_IDLE: Duration = Duration::from_secs(120);
/// New peers, each of which costs a key agreement. The caller and strangers each have this rate.
const NEW_PEERS: Rate = Rate::new(200, PEERS as u64);

/// The way that datagrams for a peer take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Path {
    /// The peer relay, on which the peer has answered a probe within the last 3 seconds.
    Udp,
    /// The DERP connection. That says nothing of whether the peer is there.
    Derp,
    /// None, while the client is trying to log in, and once it is closed.
    Disconnected,
}

pub(crate) struct Paths {
    local: Local,
    udp: bool,
    connected: bool,
    peers: HashMap<NodeKey, Peer>,
    /// The peer that has proved its key at each endpoint address.
    senders: HashMap<EndpointAddr, NodeKey>,
    /// Limit the new peers that the caller sends to, and those that write first.
    new_outbound: Bucket,
    new_inbound: Bucket,
}

impl Paths {
    pub fn new(node: SecretKey, udp: bool) -> Self {
        let local = Local { node, disco: SecretKey::generate(), allocator: None, output: Vec::new() };
        Self {
            local,
            udp,
            connected: false,
            peers: HashMap::new(),
            senders: HashMap::new(),
            new_outbound: Bucket::default(),
            new_inbound: Bucket::default(),
        }
    }

    pub fn take_output(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.local.output)
    }

    /// Whether [`Self::tick`] has nothing to do.
    pub fn is_idle(&self) -> bool {
        self.peers.is_empty()
    }

    pub fn path(&self, peer: &NodeKey, now: Moment) -> Path {
        match self.peers.get(peer).and_then(|peer| peer.addr_for(0, now)) {
            Some(_) => Path::Udp,
            None if self.connected => Path::Derp,
            None => Path::Disconnected,
        }
    }

    pub fn logged_in(&mut self, server: NodeKey, allocator: Option<DiscoKey>, now: Moment) {
        self.connected = true;
        self.local.allocator = allocator.map(|key| Allocator {
            server,
            key,
            shared: self.local.disco.shared_with(key.as_bytes()),
        });
        for peer in self.peers.values_mut() {
            peer.reset_backoff(&self.local, now);
        }
    }

    /// Endpoints stay, because they do not need DERP.
    pub fn logged_out(&mut self) {
        self.connected = false;
        self.local.allocator = None;
    }

    pub fn tick(&mut self, now: Moment) {
        self.peers.retain(|_, peer| now.since(peer.active) < PEER_IDLE);
        for peer in self.peers.values_mut() {
            peer.poll(&mut self.local, now);
        }
        self.senders.retain(|&addr, key| self.peers.get(key).is_some_and(|peer| peer.is_bound_to(addr)));
    }

    /// Where the caller's payload of this size goes. `None` is DERP.
    pub fn route(&mut self, to: NodeKey, size: usize, now: Moment) -> Option<EndpointAddr> {
        if let Some(peer) = self.peers.get_mut(&to) {
            return peer.route(size, &mut self.local, now);
        }
        if !self.udp || to == self.local.node.node_key() || !self.new_outbound.take(NEW_PEERS, now) {
            return None;
        }
        if self.peers.len() >= PEERS {
            let strangers = self.peers.iter().filter(|(_, peer)| !peer.chosen);
            let stalest = *strangers.min_by_key(|(_, peer)| peer.active)?.0;
            self.peers.remove(&stalest);
        }
        let peer = Peer::new(to, self.local.node.shared_with(to.as_bytes()), now);
        self.peers.entry(to).or_insert(peer).route(size, &mut self.local, now)
    }

    /// Says whether a packet that came over DERP is for the caller.
    pub fn on_derp(&mut self, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        let is_payload = !self.take_response(from, packet, now) && !self.take_message(from, packet, now);
        if is_payload && let Some(peer) = self.peers.get_mut(&from) {
            peer.active = now;
        }
        is_payload
    }

    fn take_response(&mut self, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        let (Some(allocator), Some((sender, sealed))) = (&self.local.allocator, disco::split(packet)) else {
            return false;
        };
        if (from, sender) != (allocator.server, allocator.key) {
            return false;
        }
        if let Some(response) = allocator.shared.open(sealed).as_deref().and_then(Response::parse) {
            for peer in self.peers.values_mut() {
                peer.on_response(&response, &mut self.local, now);
            }
        }
        true
    }

    fn take_message(&mut self, from: NodeKey, packet: &[u8], now: Moment) -> bool {
        // A plain DERP peer that echoes sends this client's own messages back.
        if !claimed_author(packet)
            .is_some_and(|author| author == from || author == self.local.node.node_key())
        {
            return false;
        }
        if let Some(peer) = self.peers.get_mut(&from) {
            let Some(opened) = Message::open(packet, &from, &peer.shared) else { return false };
            if let Opened::Message(message) = opened {
                peer.on_message(message, &mut self.local, now);
            }
            return true;
        }
        if !self.new_inbound.take(NEW_PEERS, now) {
            return true;
        }
        let shared = self.local.node.shared_with(from.as_bytes());
        let Some(opened) = Message::open(packet, &from, &shared) else { return false };
        if let Opened::Message(hello @ Message::Hello { .. }) = opened
            && self.udp
            && self.peers.len() < PEERS
        {
            self.peers.entry(from).or_insert(Peer::new(from, shared, now)).on_message(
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
                self.peers.get_mut(&from)?.active = now;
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
