//! One peer: learning its disco key, getting an endpoint, and choosing among those that there are.

use std::time::Duration;

use relayd_common::limits::client::LARGEST_UDP_PAYLOAD;
use relayd_common::{Bucket, Moment, Rate};
use relayd_steering::{Reach, Way};
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::disco;
use relayd_wire::key::{DiscoKey, NodeKey, SharedKey};

use super::endpoint::{Endpoint, EndpointAddr, RoundTrips, SAFE_PAYLOAD};
use super::local::{Local, Output, Relays, Transport};
use super::meeting::Meeting;
use super::message::Message;
use super::traffic::Traffic;

/// Hellos and offers from one peer that are acted on.
const PEER_MESSAGES: Rate = Rate::new(10, 20);
/// The first and the longest pause between attempts to get an endpoint.
const ASK: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(60)];
/// The longest pause between requests while the server answers. It keeps an endpoint that nobody can bind from expiring.
const ASK_AGAIN: Duration = Duration::from_secs(10);
/// How long the side with the greater key waits before it asks, so that only one side does.
const ASK_TIE_BREAK: Duration = Duration::from_millis(500);
/// Unanswered requests in a row after which the log says so.
const ASKS_UNTIL_LOGGED: u32 = 3;
/// How long after the last payload above the safe size that size is still probed.
const SIZE_PROBED: Duration = Duration::from_secs(30);

/// Who asked for an endpoint. In a mesh or with several relays each side may get its own, so each has a slot.
#[derive(Clone, Copy)]
enum Source {
    Server,
    Peer,
}

pub(super) struct Peer {
    key: NodeKey,
    pub shared: SharedKey,
    /// Whether the caller has sent to it. No other peer can make this client ask for a new endpoint, or
    /// name addresses for it to send to.
    pub chosen: bool,
    /// When a payload last passed, either way.
    pub active: Moment,
    pub meeting: Meeting,
    pub traffic: Traffic,
    disco: Option<DiscoKey>,
    endpoints: [Option<Endpoint>; 2],
    /// An offer that waits until the caller sends to the peer.
    pending_offer: Option<Response>,
    /// The generation of the requests for this peer.
    generation: u32,
    ask_at: Moment,
    ask_pause: Duration,
    unanswered: u32,
    message_rate: Bucket,
    /// The largest recent payload that needs a probe of its size, and until when it gets one.
    mtu_probe: (usize, Moment),
    logged_up: bool,
}

impl Peer {
    pub fn new(key: NodeKey, shared: SharedKey, now: Moment) -> Self {
        Self {
            key,
            shared,
            chosen: false,
            active: now,
            meeting: Meeting::default(),
            traffic: Traffic::new(now),
            disco: None,
            endpoints: [None, None],
            pending_offer: None,
            generation: rand::random_range(UNASKED + 1..=u32::MAX),
            ask_at: now,
            ask_pause: ASK[0],
            unanswered: 0,
            message_rate: Bucket::default(),
            mtu_probe: (0, now),
            logged_up: false,
        }
    }

    pub fn addr_for(&self, size: usize, now: Moment) -> Option<EndpointAddr> {
        self.endpoints.iter().flatten().find_map(|endpoint| endpoint.addr_for(size, now))
    }

    pub fn is_bound_to(&self, addr: EndpointAddr) -> bool {
        self.endpoints.iter().flatten().any(|endpoint| endpoint.addr() == Some(addr))
    }

    pub fn round_trips(&self) -> Option<RoundTrips> {
        self.endpoints
            .iter()
            .flatten()
            .filter_map(|endpoint| endpoint.round_trips)
            .min_by_key(|times| times.least)
    }

    /// A payload of this size has come for the caller.
    pub fn on_payload(&mut self, size: usize, by_udp: bool, local: &mut Local, now: Moment) {
        self.active = now;
        self.traffic.on_received(size, by_udp, now);
        local.busy_until = local.busy_until.max(self.traffic.busy_until);
    }

    pub fn moved(&mut self, now: Moment) {
        self.traffic.moved();
        for endpoint in self.endpoints.iter_mut().flatten() {
            endpoint.moved(now);
        }
    }

    /// The caller sends a payload of this size.
    pub fn route(&mut self, size: usize, local: &mut Local, now: Moment) -> Option<EndpointAddr> {
        self.active = now;
        if (SAFE_PAYLOAD + 1..=LARGEST_UDP_PAYLOAD).contains(&size)
            && (size >= self.mtu_probe.0 || now >= self.mtu_probe.1)
        {
            self.mtu_probe = (size, now + SIZE_PROBED);
        }
        if !std::mem::replace(&mut self.chosen, true) {
            if let Some(offer) = self.pending_offer.take() {
                self.adopt(&offer, Source::Peer, local, now);
            }
            self.traffic.wake(now);
            self.poll(local, now);
        }
        let addr =
            self.addr_for(size, now).filter(|_| self.traffic.allows_udp(size) || !local.is_connected());
        self.traffic.on_sent(size, addr.is_some(), now);
        // UDP is then the only way that there may be.
        if !local.is_connected() {
            self.traffic.wake(now);
        }
        local.busy_until = local.busy_until.max(self.traffic.busy_until);
        addr
    }

    /// Sends the greetings, binds, pings and allocation requests that are due. A peer that is not busy gets none.
    pub fn poll(&mut self, local: &mut Local, now: Moment) {
        if !self.traffic.is_busy(now) {
            (self.logged_up, self.traffic.way) = (false, Way::Udp);
            return;
        }
        local.busy_until = local.busy_until.max(self.traffic.busy_until);
        let relies_on_answers = local.logins.len() > 1 || self.traffic.way != Way::Udp;
        if self.chosen && relies_on_answers && self.meeting.greets(now) {
            self.greet(true, self.meeting.relays(local, now), local);
        }
        if local.transport == Transport::Derp {
            return;
        }
        for slot in &mut self.endpoints {
            slot.take_if(|endpoint| endpoint.is_abandoned(now));
            let Some((addr, token)) = slot.as_mut().and_then(|endpoint| endpoint.poll(local, now)) else {
                continue;
            };
            for size in std::iter::once(0).chain((now < self.mtu_probe.1).then_some(self.mtu_probe.0)) {
                let ping = Message::Ping { token, sent: self.traffic.small_sent };
                let ping = ping.seal(&local.node.node_key(), &self.shared, size);
                local.output.push(Output::Udp(addr.address, addr.probe(&ping)));
            }
        }
        let addr = self.addr_for(0, now);
        match (addr, std::mem::replace(&mut self.logged_up, addr.is_some())) {
            (Some(addr), false) => {
                tracing::info!(peer = %self.key, relay = %addr.address, "the path is now UDP")
            }
            (None, true) => tracing::info!(peer = %self.key, "UDP has stopped, so the path is now DERP"),
            _ => {}
        }
        if addr.is_some() {
            self.reset_backoff(local, now);
        } else if self.chosen && now >= self.ask_at {
            self.ask(local, now);
        }
    }

    /// Without UDP there is nothing to compare. But a try goes on through a pause, as a policer causes.
    pub fn steer(&mut self, local: &Local, now: Moment) {
        let has_choice = self.addr_for(0, now).is_some() || self.traffic.way != Way::Udp;
        let steers = local.transport == Transport::Steered && self.traffic.is_busy(now) && has_choice;
        let Some(round_trips) = self.round_trips().filter(|_| steers) else {
            self.traffic.way = Way::Udp;
            return;
        };
        let answers = local.is_connected() && !self.meeting.is_unanswered(now);
        let was_bridged = self.traffic.way == Way::Bridged;
        self.traffic.steer(round_trips, if answers { Reach::Here(0) } else { Reach::Nowhere }, now);
        if was_bridged != (self.traffic.way == Way::Bridged) {
            tracing::debug!(peer = %self.key, way = ?self.traffic.way, "steered");
        }
    }

    pub fn reset_backoff(&mut self, local: &Local, now: Moment) {
        let yields = self.disco.is_some() && local.node.node_key() > self.key;
        self.ask_at = if yields { now + ASK_TIE_BREAK } else { now };
        self.ask_pause = ASK[0];
        self.unanswered = 0;
    }

    /// It sends a hello every time, because the peer may have restarted with another disco key.
    fn ask(&mut self, local: &mut Local, now: Moment) {
        let relays = self.meeting.relays(local, now);
        let allocates = |&relay: &usize| local.login(relay).is_some_and(|login| login.allocator.is_some());
        let Some(relay) = (0..local.logins.len()).filter(|&relay| relays.has(relay)).find(allocates) else {
            return;
        };
        if self.disco.is_some() {
            self.send_request(relay, local);
            if self.unanswered == ASKS_UNTIL_LOGGED {
                tracing::info!(
                    peer = %self.key,
                    "the relay gives no UDP endpoint: the peer has left, or the relay's log says why"
                );
            }
            self.unanswered = self.unanswered.saturating_add(1);
        }
        self.greet(true, relays, local);
        self.ask_at = now + self.ask_pause;
        self.ask_pause = (self.ask_pause * 2).min(ASK[1]);
    }

    fn send_request(&self, relay: usize, local: &mut Local) {
        let Some((login, remote)) = local.login(relay).zip(self.disco) else { return };
        let Some((_, shared)) = &login.allocator else { return };
        let own = local.disco.disco_key();
        let mut packet = Vec::new();
        let request = Request { clients: [own, remote], generation: self.generation };
        disco::seal(&own, shared, &request.to_bytes_naming(&self.key), &mut packet);
        local.output.push(Output::Derp(Relays::one(relay), login.server, packet));
    }

    fn greet(&self, wants_reply: bool, relays: Relays, local: &mut Local) {
        self.send_over_derp(&Message::Hello { disco: local.disco.disco_key(), wants_reply }, relays, local);
    }

    fn send_over_derp(&self, message: &Message, relays: Relays, local: &mut Local) {
        local.output.push(Output::Derp(
            relays,
            self.key,
            message.seal(&local.node.node_key(), &self.shared, 0),
        ));
    }

    /// A message that came over DERP.
    pub fn on_message(&mut self, relay: usize, message: Message, local: &mut Local, now: Moment) {
        self.meeting.on_heard(relay, local, now);
        if !self.message_rate.take(PEER_MESSAGES, now) {
            return;
        }
        match message {
            Message::Hello { disco, wants_reply } => {
                if wants_reply {
                    self.greet(false, Relays::one(relay), local);
                }
                if self.disco.replace(disco) != Some(disco) {
                    self.endpoints = [None, None];
                    self.pending_offer = None;
                    self.traffic.wake(now);
                    self.reset_backoff(local, now);
                }
            }
            Message::Offer(offer) if self.chosen => self.adopt(&offer, Source::Peer, local, now),
            Message::Offer(offer) => self.pending_offer = Some(offer),
            Message::Ping { .. } | Message::Pong { .. } => {}
        }
        self.poll(local, now);
    }

    /// An endpoint from this client's own server, which may be for another peer.
    pub fn on_response(&mut self, relay: usize, response: &Response, local: &mut Local, now: Moment) {
        if response.generation == self.generation {
            self.ask_at = self.ask_at.min(now + ASK_AGAIN);
            self.unanswered = 0;
            self.send_over_derp(&Message::Offer(response.clone()), Relays::one(relay), local);
        } else if response.generation != UNASKED {
            return;
        }
        let knows = |peer: &Self| peer.endpoints.iter().flatten().any(|endpoint| endpoint.is(response));
        let was_known = knows(self);
        let is_own = response.generation != UNASKED || self.meeting.relay().is_none_or(|own| own == relay);
        self.adopt(response, if is_own { Source::Server } else { Source::Peer }, local, now);
        // Only a request proves to the relay whose this side is. Until then the peer pays for what this client sends.
        if response.generation == UNASKED && !was_known && knows(self) {
            self.send_request(relay, local);
        }
        self.poll(local, now);
    }

    fn adopt(&mut self, response: &Response, source: Source, local: &Local, now: Moment) {
        let (own, [a, b]) = (local.disco.disco_key(), response.clients);
        let Some(remote) = self.disco.filter(|&remote| [(a, b), (b, a)].contains(&(own, remote))) else {
            return;
        };
        match self.endpoints.iter_mut().flatten().find(|endpoint| endpoint.is(response)) {
            Some(endpoint) => endpoint.renew(response, now),
            None => self.endpoints[source as usize] = Some(Endpoint::new(response, remote, local, now)),
        }
    }

    pub fn on_challenge(&mut self, from: EndpointAddr, datagram: &[u8], local: &mut Local, now: Moment) {
        if self
            .endpoints
            .iter_mut()
            .flatten()
            .any(|endpoint| endpoint.on_challenge(from, datagram, local, now))
        {
            self.poll(local, now);
        }
    }

    /// A message of `size` bytes that came over an endpoint.
    pub fn on_probe(
        &mut self,
        addr: EndpointAddr,
        message: &Message,
        size: usize,
        local: &mut Local,
        now: Moment,
    ) {
        let Some(endpoint) =
            self.endpoints.iter_mut().flatten().find(|endpoint| endpoint.addr() == Some(addr))
        else {
            return;
        };
        match *message {
            Message::Ping { token, sent } => {
                self.traffic.on_report(sent);
                endpoint.on_ping(now);
                let pong = Message::Pong { token, size: u16::try_from(size).unwrap_or_default() };
                let pong = pong.seal(&local.node.node_key(), &self.shared, 0);
                local.output.push(Output::Udp(addr.address, addr.probe(&pong)));
            }
            Message::Pong { token, size } => endpoint.on_pong(token, size.into(), now),
            Message::Hello { .. } | Message::Offer(_) => {}
        }
        self.poll(local, now);
    }
}
