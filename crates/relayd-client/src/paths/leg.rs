//! One endpoint: binding it, and finding out whether and how much it carries.

use std::net::SocketAddr;

use relayd_common::Moment;
use relayd_common::limits::client::{
    EARLY_BIND, ENDPOINT_KEPT, PROBE, PROBE_AGAIN, PROOF, SAFE_PAYLOAD, SEARCH,
};
use relayd_common::limits::udp::MAX_ADVERTISED;
use relayd_wire::allocation::Response;
use relayd_wire::disco::{CHALLENGE_LEN, Handshake, Step};
use relayd_wire::key::{DiscoKey, SharedKey};

use super::{Lane, Local, Output};

pub(super) struct Leg {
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
    /// Starts as the time of its making.
    proved_until: Moment,
    /// A size beyond the safe one that it carries, and until when that is believed.
    carries: (usize, Moment),
    offered: Moment,
}

impl Leg {
    pub fn new(endpoint: &Response, remote: DiscoKey, local: &Local, now: Moment) -> Self {
        let mut leg = Self {
            server: endpoint.server,
            shared: local.disco.shared_with(endpoint.server.as_bytes()),
            vni: endpoint.vni,
            remote,
            candidates: Vec::new(),
            address: None,
            binding: None,
            bind_at: now,
            probe_at: now,
            probed: now,
            mask: rand::random(),
            proved_until: now,
            carries: (0, now),
            offered: now,
        };
        leg.renew(endpoint, now);
        leg
    }

    pub fn is(&self, endpoint: &Response) -> bool {
        (self.server, self.vni) == (endpoint.server, endpoint.vni)
    }

    pub fn renew(&mut self, endpoint: &Response, now: Moment) {
        self.candidates = endpoint.addresses.iter().copied().take(MAX_ADVERTISED).collect();
        self.offered = now;
    }

    pub fn is_abandoned(&self, now: Moment) -> bool {
        now.since(self.offered.max(self.proved_until)) > ENDPOINT_KEPT
    }

    pub fn lane(&self) -> Option<Lane> {
        self.address.map(|address| Lane { address, vni: self.vni })
    }

    /// The lane, if a payload of this size is known to get through.
    pub fn lane_for(&self, size: usize, now: Moment) -> Option<Lane> {
        let fits = size <= SAFE_PAYLOAD || (size <= self.carries.0 && now < self.carries.1);
        self.lane().filter(|_| fits && now < self.proved_until)
    }

    /// Binds if that is due. Returns the lane and token of a ping if one is.
    pub fn poll(&mut self, local: &mut Local, now: Moment) -> Option<(Lane, u64)> {
        let search_pause = (now.since(self.proved_until) / 8).clamp(SEARCH[0], SEARCH[1]);
        if now + EARLY_BIND >= self.proved_until && now >= self.bind_at {
            let (vni, remote, generation) = (self.vni, self.remote, rand::random_range(1..=u32::MAX));
            let bind = Handshake { step: Step::Bind, vni, generation, remote, challenge: [0; CHALLENGE_LEN] };
            let datagram = bind.to_datagram(&local.disco.disco_key(), &self.shared);
            local.output.extend(self.candidates.iter().map(|&to| Output::Udp(to, datagram.clone())));
            (self.binding, self.bind_at) = (Some(generation), now + search_pause);
        }
        let lane = self.lane().filter(|_| now >= self.probe_at)?;
        self.probed = now;
        self.probe_at = now + if now < self.proved_until { PROBE_AGAIN } else { search_pause };
        Some((lane, now.as_micros() ^ self.mask))
    }

    /// Answers the first challenge of a bind, which is that of the nearest address. Says whether it did.
    pub fn on_challenge(&mut self, from: Lane, datagram: &[u8], local: &mut Local, now: Moment) -> bool {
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
        (self.binding, self.address, self.probe_at) = (None, Some(from.address), now);
        true
    }

    /// The peer gets through, so a probe of this side's own may too.
    pub fn on_ping(&mut self, now: Moment) {
        if now >= self.proved_until {
            self.probe_at = self.probe_at.min(self.probed + PROBE_AGAIN);
        }
    }

    /// Counts from when the ping was sent, so that a late or replayed pong proves nothing new.
    pub fn on_pong(&mut self, token: u64, size: usize, now: Moment) {
        let sent = Moment::from_micros(token ^ self.mask);
        if sent > now || sent + PROOF <= now {
            return;
        }
        if sent + PROOF > self.proved_until {
            (self.proved_until, self.probe_at) = (sent + PROOF, sent + PROBE);
        }
        if size > SAFE_PAYLOAD && (size >= self.carries.0 || now >= self.carries.1) {
            self.carries = (size, sent + PROOF);
        }
    }
}
