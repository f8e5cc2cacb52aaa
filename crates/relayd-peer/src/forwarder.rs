//! One shard's verdicts on peer-relay datagrams.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use relayd_common::limits::udp::MAX_ENDPOINTS;
use relayd_common::offload::TRAIN_TAIL;
use relayd_common::{Moment, UdpPath};
use relayd_sessions::metering::{Limiter, Refusal};
use relayd_sessions::{Bindings, Endpoint, Endpoints};
use relayd_wire::disco::looks_like_disco;
use relayd_wire::geneve::{HEADER_LEN, Header};

use crate::{Binder, PeerDrop, Verdict};

/// How often a busy shard lets go of the endpoints that have ended.
const ROUTE_SWEEP: Duration = Duration::from_secs(10);

/// Forwards from its own copy of each endpoint's paths, so that data takes no lock.
pub struct Forwarder<'a> {
    endpoints: &'a Endpoints,
    binder: &'a Binder,
    /// Set for each batch, while there is a limit.
    pub limiter: Option<&'a Limiter>,
    cache: HashMap<u32, CachedEndpoint>,
    /// The VNIs whose traffic in this batch is not counted yet.
    used: Vec<u32>,
    sweep_at: Moment,
}

struct CachedEndpoint {
    endpoint: Arc<Endpoint>,
    bindings: Bindings,
    /// Packets and bytes from each side in this batch.
    unsettled: [(u64, u64); 2],
}

impl<'a> Forwarder<'a> {
    pub fn new(endpoints: &'a Endpoints, binder: &'a Binder) -> Self {
        Self {
            endpoints,
            binder,
            limiter: None,
            cache: HashMap::default(),
            used: Vec::new(),
            sweep_at: Moment::START,
        }
    }

    /// Takes the first run off a train of datagrams that have `segment` bytes each, the last perhaps
    /// fewer. A run is one datagram, or several of data with the same header and their tail. Call [`Self::settle`] after
    /// each batch.
    #[inline]
    pub fn judge<'t>(
        &mut self,
        from: &UdpPath,
        train: &mut &'t [u8],
        segment: usize,
        now: Moment,
    ) -> (&'t [u8], Verdict) {
        let mut datagrams = train.chunks(segment.max(1));
        let first = datagrams.next().unwrap_or_default();
        let mut packets = 1;
        let mut bytes = first.len();
        let verdict = match Header::parse(first) {
            None if first == TRAIN_TAIL => Err(PeerDrop::TrainTail),
            None => Err(PeerDrop::Malformed),
            Some((header, packet)) if header.control => self.control(from, header, packet, now),
            Some((header, packet)) => {
                let is_alike = |next: &[u8]| next.first_chunk::<HEADER_LEN>() == first.first_chunk();
                for next in datagrams.take_while(|next| is_alike(next) || *next == TRAIN_TAIL) {
                    packets += 1;
                    bytes += next.len();
                }
                self.data(from, header.vni, packet, packets, bytes as u64, now)
            }
        };
        let run;
        (run, *train) = train.split_at(bytes);
        (run, verdict.unwrap_or_else(Verdict::Drop))
    }

    /// Adds the batch's traffic to the counters of its endpoints and their payers.
    pub fn settle(&mut self, now: Moment) {
        for vni in self.used.drain(..) {
            if let Some(cached) = self.cache.get_mut(&vni) {
                cached.settle(now);
            }
        }
        if self.cache.len() > MAX_ENDPOINTS {
            self.cache.clear();
        } else if now >= self.sweep_at {
            self.sweep_at = now + ROUTE_SWEEP;
            self.cache.retain(|_, cached| cached.is_current());
        }
    }

    #[cold]
    fn control(
        &self,
        from: &UdpPath,
        header: Header,
        packet: &[u8],
        now: Moment,
    ) -> Result<Verdict, PeerDrop> {
        let endpoint = self.endpoints.get(header.vni).ok_or(PeerDrop::UnknownVni)?;
        self.binder.handle(&endpoint, from, header, packet, now)
    }

    /// Follows udprelay's `handleDataPacket`.
    #[inline]
    fn data(
        &mut self,
        from: &UdpPath,
        vni: u32,
        first: &[u8],
        packets: u64,
        bytes: u64,
        now: Moment,
    ) -> Result<Verdict, PeerDrop> {
        let cached = match self.cache.get_mut(&vni) {
            Some(cached) if cached.is_current() => cached,
            _ => Self::look_up(&mut self.cache, self.endpoints, vni, now).ok_or(PeerDrop::UnknownVni)?,
        };
        let paths = &cached.bindings.paths;
        let is_source = |path: &Option<UdpPath>| path.as_ref().is_some_and(|path| path.remote == from.remote);
        let side = paths.iter().position(is_source).ok_or(PeerDrop::UnboundSource)?;
        let to = paths[1 - side].ok_or(PeerDrop::PeerUnbound)?;
        if paths[side] != Some(*from) {
            cached.endpoint.set_local(side, from.local);
        }
        if let Some(limiter) = self.limiter {
            cached.pay(limiter, side, first, bytes, now)?;
        }
        if cached.unsettled == [(0, 0); 2] {
            self.used.push(vni);
        }
        cached.unsettled[side].0 += packets;
        cached.unsettled[side].1 += bytes;
        Ok(Verdict::Forward(to))
    }

    #[cold]
    fn look_up<'r>(
        cache: &'r mut HashMap<u32, CachedEndpoint>,
        endpoints: &Endpoints,
        vni: u32,
        now: Moment,
    ) -> Option<&'r mut CachedEndpoint> {
        if let Entry::Occupied(stale) = cache.entry(vni) {
            stale.remove().settle(now);
        }
        let endpoint = endpoints.get(vni)?;
        let bindings = Some(endpoint.snapshot()).filter(|bindings| !bindings.ended)?;
        Some(cache.entry(vni).or_insert(CachedEndpoint { endpoint, bindings, unsettled: [(0, 0); 2] }))
    }
}

impl CachedEndpoint {
    /// Clients leave a path whose disco pings are lost, so those may still pass when data is refused.
    #[inline(never)]
    fn pay(
        &self,
        limiter: &Limiter,
        side: usize,
        first: &[u8],
        bytes: u64,
        now: Moment,
    ) -> Result<(), PeerDrop> {
        let paid = limiter.police(self.endpoint.payer(side), bytes, now, || looks_like_disco(first));
        paid.map_err(|refusal| match refusal {
            Refusal::OverRate => PeerDrop::OverRate,
            Refusal::OverQuota => PeerDrop::OverQuota,
        })
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.endpoint.is_current(&self.bindings)
    }

    fn settle(&mut self, now: Moment) {
        for (side, (packets, bytes)) in std::mem::take(&mut self.unsettled).into_iter().enumerate() {
            if packets > 0 {
                self.endpoint.record(side, packets, bytes, now);
            }
        }
    }
}

#[cfg(test)]
mod fuzz {
    use relayd_wire::disco::MAGIC;
    use relayd_wire::key::DiscoKey;

    use super::*;

    #[test]
    fn trains() {
        let endpoints = Endpoints::default();
        let binder = Binder::generate();
        let keys = [1, 2].map(|byte| DiscoKey::from_bytes([byte; 32]));
        let endpoint = endpoints.allocate(binder.key(), keys, None, Moment::START).unwrap().endpoint;
        let paths = [1, 2].map(|port| UdpPath::from(std::net::SocketAddr::from(([192, 0, 2, 1], port))));
        for (side, path) in paths.into_iter().enumerate() {
            endpoint.begin_handshake(side, 1);
            endpoint.finish_handshake(side, 1, path, Moment::START, |_| true);
        }
        let data = [&[10][..], &b"\0\0\x7a\x12\0\0\x01\0hi".repeat(3)].concat();
        let control = [&b"\xff\0\x80\x7a\x11\0\0\x01\0"[..], &MAGIC, &[1; 140]].concat();
        relayd_fuzz::bytes(&[&data, &control], |input| {
            let Some((&segment, mut train)) = input.split_first() else { return };
            let mut forwarder = Forwarder::new(&endpoints, &binder);
            while !train.is_empty() {
                let (run, verdict) = forwarder.judge(&paths[0], &mut train, segment.into(), Moment::START);
                let is_ours = Header::parse(run)
                    .is_some_and(|(header, _)| !header.control && header.vni == endpoint.vni);
                assert!(!run.is_empty() && (verdict == Verdict::Forward(paths[1])) == is_ours);
                assert!(is_ours || matches!(verdict, Verdict::Drop(_)));
            }
        });
    }
}
