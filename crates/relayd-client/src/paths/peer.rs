//! One peer: learning its disco key, getting an endpoint, and choosing among those that there are.

use std::time::Duration;

use relayd_common::limits::client::{
    ASK, ASK_AGAIN, ASK_DEFERENCE, ASKS_UNTIL_LOGGED, LARGEST_UDP_PAYLOAD, PEER_NOTES, SAFE_PAYLOAD,
    SIZE_PROBED,
};
use relayd_common::{Bucket, Moment};
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::disco;
use relayd_wire::key::{DiscoKey, NodeKey, SharedKey};

use super::leg::Leg;
use super::note::Note;
use super::{Lane, Local, Output};

/// Who told of an endpoint. In a mesh each side's server may give one, so each has a place.
#[derive(Clone, Copy)]
enum Source {
    Server,
    Peer,
}

pub(super) struct Peer {
    key: NodeKey,
    pub shared: SharedKey,
    /// Whether the caller has sent to it. No other peer can make this client ask for an endpoint, which is
    /// charged to the asker, or name addresses for it to send to.
    pub chosen: bool,
    /// When a payload last passed, either way.
    pub active: Moment,
    disco: Option<DiscoKey>,
    legs: [Option<Leg>; 2],
    /// An offer that waits for the peer to be chosen.
    held: Option<Response>,
    /// The generation of the requests for this peer.
    ticket: u32,
    ask_at: Moment,
    ask_pause: Duration,
    unanswered: u32,
    notes: Bucket,
    /// The largest recent payload that needs a probe of its size, and until when it gets one.
    large: (usize, Moment),
    logged_up: bool,
}

impl Peer {
    pub fn new(key: NodeKey, shared: SharedKey, now: Moment) -> Self {
        Self {
            key,
            shared,
            chosen: false,
            active: now,
            disco: None,
            legs: [None, None],
            held: None,
            ticket: rand::random_range(UNASKED + 1..=u32::MAX),
            ask_at: now,
            ask_pause: ASK[0],
            unanswered: 0,
            notes: Bucket::default(),
            large: (0, now),
            logged_up: false,
        }
    }

    pub fn lane_for(&self, size: usize, now: Moment) -> Option<Lane> {
        self.legs.iter().flatten().find_map(|leg| leg.lane_for(size, now))
    }

    pub fn is_bound_to(&self, lane: Lane) -> bool {
        self.legs.iter().flatten().any(|leg| leg.lane() == Some(lane))
    }

    /// The caller sends a payload of this size.
    pub fn route(&mut self, size: usize, local: &mut Local, now: Moment) -> Option<Lane> {
        self.active = now;
        if (SAFE_PAYLOAD + 1..=LARGEST_UDP_PAYLOAD).contains(&size)
            && (size >= self.large.0 || now >= self.large.1)
        {
            self.large = (size, now + SIZE_PROBED);
        }
        if !std::mem::replace(&mut self.chosen, true) {
            if let Some(offer) = self.held.take() {
                self.adopt(&offer, Source::Peer, local, now);
            }
            self.poll(local, now);
        }
        self.lane_for(size, now)
    }

    /// Does what is due.
    pub fn poll(&mut self, local: &mut Local, now: Moment) {
        for place in &mut self.legs {
            place.take_if(|leg| leg.is_abandoned(now));
            let Some((lane, token)) = place.as_mut().and_then(|leg| leg.poll(local, now)) else { continue };
            for size in std::iter::once(0).chain((now < self.large.1).then_some(self.large.0)) {
                let ping = Note::Ping { token }.seal(&local.node.node_key(), &self.shared, size);
                local.output.push(Output::Udp(lane.address, lane.probe(&ping)));
            }
        }
        let lane = self.lane_for(0, now);
        match (lane, std::mem::replace(&mut self.logged_up, lane.is_some())) {
            (Some(lane), false) => {
                tracing::info!(peer = %self.key, relay = %lane.address, "the path is now UDP")
            }
            (None, true) => tracing::info!(peer = %self.key, "UDP has stopped, so the path is now DERP"),
            _ => {}
        }
        if lane.is_some() {
            self.ask_afresh(local, now);
        } else if self.chosen && now >= self.ask_at {
            self.ask(local, now);
        }
    }

    pub fn ask_afresh(&mut self, local: &Local, now: Moment) {
        let defers = self.disco.is_some() && local.node.node_key() > self.key;
        self.ask_at = if defers { now + ASK_DEFERENCE } else { now };
        (self.ask_pause, self.unanswered) = (ASK[0], 0);
    }

    /// It greets every time, because the peer may have restarted with another disco key.
    fn ask(&mut self, local: &mut Local, now: Moment) {
        let Some(allocator) = &local.allocator else { return };
        if let Some(remote) = self.disco {
            let (own, mut packet) = (local.disco.disco_key(), Vec::new());
            let request = Request { clients: [own, remote], generation: self.ticket };
            disco::seal(&own, &allocator.shared, &request.to_bytes_naming(&self.key), &mut packet);
            local.output.push(Output::Derp(allocator.server, packet));
            if self.unanswered == ASKS_UNTIL_LOGGED {
                tracing::info!(
                    peer = %self.key,
                    "the relay gives no UDP endpoint: the peer has left, or the relay's log says why"
                );
            }
            self.unanswered = self.unanswered.saturating_add(1);
        }
        self.tell(&Note::Hello { disco: local.disco.disco_key(), wants_reply: true }, local);
        self.ask_at = now + self.ask_pause;
        self.ask_pause = (self.ask_pause * 2).min(ASK[1]);
    }

    fn tell(&self, note: &Note, local: &mut Local) {
        local.output.push(Output::Derp(self.key, note.seal(&local.node.node_key(), &self.shared, 0)));
    }

    /// A note that came over DERP.
    pub fn on_note(&mut self, note: Note, local: &mut Local, now: Moment) {
        if !self.notes.take(PEER_NOTES, now) {
            return;
        }
        match note {
            Note::Hello { disco, wants_reply } => {
                if wants_reply {
                    self.tell(&Note::Hello { disco: local.disco.disco_key(), wants_reply: false }, local);
                }
                if self.disco.replace(disco) != Some(disco) {
                    (self.legs, self.held) = ([None, None], None);
                    self.ask_afresh(local, now);
                }
            }
            Note::Offer(offer) if self.chosen => self.adopt(&offer, Source::Peer, local, now),
            Note::Offer(offer) => self.held = Some(offer),
            Note::Ping { .. } | Note::Pong { .. } => {}
        }
        self.poll(local, now);
    }

    /// An endpoint from this client's own server, which may be for another peer.
    pub fn on_response(&mut self, response: &Response, local: &mut Local, now: Moment) {
        if response.generation == self.ticket {
            (self.ask_at, self.unanswered) = (self.ask_at.min(now + ASK_AGAIN), 0);
            self.tell(&Note::Offer(response.clone()), local);
        } else if response.generation != UNASKED {
            return;
        }
        self.adopt(response, Source::Server, local, now);
        self.poll(local, now);
    }

    fn adopt(&mut self, endpoint: &Response, source: Source, local: &Local, now: Moment) {
        let (own, [a, b]) = (local.disco.disco_key(), endpoint.clients);
        let Some(remote) = self.disco.filter(|&remote| [(a, b), (b, a)].contains(&(own, remote))) else {
            return;
        };
        match self.legs.iter_mut().flatten().find(|leg| leg.is(endpoint)) {
            Some(leg) => leg.renew(endpoint, now),
            None => self.legs[source as usize] = Some(Leg::new(endpoint, remote, local, now)),
        }
    }

    pub fn on_challenge(&mut self, from: Lane, datagram: &[u8], local: &mut Local, now: Moment) {
        if self.legs.iter_mut().flatten().any(|leg| leg.on_challenge(from, datagram, local, now)) {
            self.poll(local, now);
        }
    }

    /// A note of `size` bytes that came over an endpoint.
    pub fn on_probe(&mut self, lane: Lane, note: &Note, size: usize, local: &mut Local, now: Moment) {
        let Some(leg) = self.legs.iter_mut().flatten().find(|leg| leg.lane() == Some(lane)) else { return };
        match *note {
            Note::Ping { token } => {
                leg.on_ping(now);
                let pong = Note::Pong { token, size: u16::try_from(size).unwrap_or_default() };
                let pong = pong.seal(&local.node.node_key(), &self.shared, 0);
                local.output.push(Output::Udp(lane.address, lane.probe(&pong)));
            }
            Note::Pong { token, size } => leg.on_pong(token, size.into(), now),
            Note::Hello { .. } | Note::Offer(_) => {}
        }
        self.poll(local, now);
    }
}
