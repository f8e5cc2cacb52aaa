//! One endpoint: binding it, and finding out whether and how much it carries.
//!
//! The bind follows magicsock's `relayManager.handshakeServerEndpoint`.

use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::udp::MAX_ADVERTISED;
use relayd_wire::allocation::Response;
use relayd_wire::disco::{CHALLENGE_LEN, Handshake, Step};
use relayd_wire::geneve::{HEADER_LEN, Header, PROTOCOL_DISCO, PROTOCOL_WIREGUARD};
use relayd_wire::key::{DiscoKey, SharedKey};

use super::local::{Local, Output};

/// How long an endpoint is kept that neither works nor is offered again.
const ENDPOINT_KEPT: Duration = Duration::from_secs(60);
/// Between probes of a path that works.
const PROBE: Duration = Duration::from_secs(1);
/// Between probes once one is unanswered.
const PROBE_AGAIN: Duration = Duration::from_millis(250);
/// How long after a probe was sent its answer keeps a path in use.
const PATH_TRUSTED: Duration = Duration::from_millis(2500);
/// How long before a path's trust ends the client binds again, in case its address has changed.
const EARLY_BIND: Duration = Duration::from_millis(500);
/// The first and the longest pause between binds and probes on a path that does not work.
const SEARCH: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(4)];
/// The payload that any UDP path is taken to carry: it fills IPv6's minimum MTU.
pub(super) const SAFE_PAYLOAD: usize = 1224;

pub(super) struct Endpoint {
    server: DiscoKey,
    shared: SharedKey,
    vni: u32,
    remote: DiscoKey,
    candidates: Vec<SocketAddr>,
    /// The candidate whose challenge was last answered.
    address: Option<SocketAddr>,
    /// The generation of the bind whose challenge has yet to come.
    binding: Option<u32>,
    bind_at: Moment,
    probe_at: Moment,
    probed: Moment,
    /// A ping's token is the time at which it was sent, under this mask.
    mask: u64,
    /// Like magicsock's `trustBestAddrUntil`. It starts as the time at which the endpoint was added.
    trusted_until: Moment,
    /// The largest probe above [`SAFE_PAYLOAD`] that was answered, and until when that is trusted.
    path_mtu: (usize, Moment),
    offered: Moment,
    /// Of the probes since this host last moved.
    pub round_trips: Option<RoundTrips>,
}

#[derive(Clone, Copy)]
pub(super) struct RoundTrips {
    pub least: Duration,
    pub latest: Duration,
}

impl Endpoint {
    pub fn new(response: &Response, remote: DiscoKey, local: &Local, now: Moment) -> Self {
        let mut endpoint = Self {
            server: response.server,
            shared: local.disco.shared_with(response.server.as_bytes()),
            vni: response.vni,
            remote,
            candidates: Vec::new(),
            address: None,
            binding: None,
            bind_at: now,
            probe_at: now,
            probed: now,
            mask: rand::random(),
            trusted_until: now,
            path_mtu: (0, now),
            offered: now,
            round_trips: None,
        };
        endpoint.renew(response, now);
        endpoint
    }

    pub fn is(&self, response: &Response) -> bool {
        (self.server, self.vni) == (response.server, response.vni)
    }

    pub fn renew(&mut self, response: &Response, now: Moment) {
        self.candidates = response.addresses.iter().copied().take(MAX_ADVERTISED).collect();
        self.offered = now;
    }

    pub fn is_abandoned(&self, now: Moment) -> bool {
        now.since(self.offered.max(self.trusted_until)) > ENDPOINT_KEPT
    }

    pub fn addr(&self) -> Option<EndpointAddr> {
        self.address.map(|address| EndpointAddr { address, vni: self.vni })
    }

    /// The address, if a payload of this size is known to get through.
    pub fn addr_for(&self, size: usize, now: Moment) -> Option<EndpointAddr> {
        let fits = size <= SAFE_PAYLOAD || (size <= self.path_mtu.0 && now < self.path_mtu.1);
        self.addr().filter(|_| fits && now < self.trusted_until)
    }

    /// Binds if that is due. Returns the address and token of a ping if one is.
    pub fn poll(&mut self, local: &mut Local, now: Moment) -> Option<(EndpointAddr, u64)> {
        let search_pause = (now.since(self.trusted_until) / 8).clamp(SEARCH[0], SEARCH[1]);
        if now + EARLY_BIND >= self.trusted_until && now >= self.bind_at {
            let vni = self.vni;
            let remote = self.remote;
            let generation = rand::random_range(1..=u32::MAX);
            let bind = Handshake { step: Step::Bind, vni, generation, remote, challenge: [0; CHALLENGE_LEN] };
            let datagram = bind.to_datagram(&local.disco.disco_key(), &self.shared);
            local.output.extend(self.candidates.iter().map(|&to| Output::Udp(to, datagram.clone())));
            self.binding = Some(generation);
            self.bind_at = now + search_pause;
        }
        let addr = self.addr().filter(|_| now >= self.probe_at)?;
        self.probed = now;
        self.probe_at = now + if now < self.trusted_until { PROBE_AGAIN } else { search_pause };
        Some((addr, now.as_micros() ^ self.mask))
    }

    /// Answers the first challenge of a bind, which is that of the nearest address. Says whether it did.
    pub fn on_challenge(
        &mut self,
        from: EndpointAddr,
        datagram: &[u8],
        local: &mut Local,
        now: Moment,
    ) -> bool {
        if from.vni != self.vni || self.binding.is_none() || !self.candidates.contains(&from.address) {
            return false;
        }
        let is_awaited =
            |message: &Handshake| message.step == Step::Challenge && Some(message.generation) == self.binding;
        let Some(challenge) = Handshake::from_datagram(datagram, &self.shared).filter(is_awaited) else {
            return false;
        };
        let answer = Handshake { step: Step::Answer, ..challenge };
        local
            .output
            .push(Output::Udp(from.address, answer.to_datagram(&local.disco.disco_key(), &self.shared)));
        self.binding = None;
        self.address = Some(from.address);
        self.probe_at = now;
        true
    }

    /// This host's address has changed, so the relay's answers go astray until it binds again.
    pub fn moved(&mut self, now: Moment) {
        (self.trusted_until, self.bind_at, self.round_trips) = (self.trusted_until.min(now), now, None);
    }

    /// The peer's ping arrived, so the path may work again: probe it soon.
    pub fn on_ping(&mut self, now: Moment) {
        if now >= self.trusted_until {
            self.probe_at = self.probe_at.min(self.probed + PROBE_AGAIN);
        }
    }

    /// Counts from when the ping was sent, so that a late or replayed pong proves nothing new.
    pub fn on_pong(&mut self, token: u64, size: usize, now: Moment) {
        let sent = Moment::from_micros(token ^ self.mask);
        if sent > now || sent + PATH_TRUSTED <= now {
            return;
        }
        if sent + PATH_TRUSTED > self.trusted_until {
            let latest = now.since(sent);
            let least = self.round_trips.map_or(latest, |before| before.least.min(latest));
            self.round_trips = Some(RoundTrips { least, latest });
            self.trusted_until = sent + PATH_TRUSTED;
            self.probe_at = sent + PROBE;
        }
        if size > SAFE_PAYLOAD && (size >= self.path_mtu.0 || now >= self.path_mtu.1) {
            self.path_mtu = (size, sent + PATH_TRUSTED);
        }
    }
}

/// An endpoint, at one of its addresses, like magicsock's `epAddr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EndpointAddr {
    pub address: SocketAddr,
    pub vni: u32,
}

impl EndpointAddr {
    /// What goes in front of a payload.
    pub fn header(self) -> [u8; HEADER_LEN] {
        Header { control: false, protocol: PROTOCOL_WIREGUARD, vni: self.vni }.to_bytes()
    }

    pub fn probe(self, message: &[u8]) -> Vec<u8> {
        [&Header { control: false, protocol: PROTOCOL_DISCO, vni: self.vni }.to_bytes()[..], message].concat()
    }
}
