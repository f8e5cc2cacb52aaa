//! One shard's verdicts on peer-relay datagrams.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use foldhash::HashMap;
use relayd_common::limits::udp::MAX_ENDPOINTS;
use relayd_common::offload::TRAIN_TAIL;
use relayd_common::{Moment, UdpPath};
use relayd_sessions::metering::{Limiter, Refusal};
use relayd_sessions::{Bindings, Endpoint, Endpoints, Way};
use relayd_steering::{ACKNOWLEDGEMENT_BYTES, BULK_BYTES};
use relayd_wire::disco::{self, PING_LEN, looks_like_disco};
use relayd_wire::geneve::{HEADER_LEN, Header};
use relayd_wire::wireguard;

use crate::{Binder, PeerDrop, Verdict};

/// How often a busy shard lets go of the endpoints that have ended.
const ROUTE_SWEEP: Duration = Duration::from_secs(10);

/// A longer gap in WireGuard's counters is a pause in this path's use, and no loss.
const LONGEST_GAP: u64 = 256;

/// Forwards from its own copy of each endpoint's paths, so that data takes no lock.
pub struct Forwarder<'a> {
    endpoints: &'a Endpoints,
    binder: &'a Binder,
    /// Set for each batch, while there is a limit.
    pub limiter: Option<&'a Limiter>,
    /// Set for each batch, unless the bridge is off.
    pub may_bridge: bool,
    /// Set for each batch. Without pongs clients leave a path, and their data passes until they have.
    pub is_draining: bool,
    /// Endpoints that have begun to carry large packets, for the bridge to take.
    pub busy: Vec<Arc<Endpoint>>,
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
    /// The index and the highest counter of what each side has sent, while the shard sees all of it.
    counters: [Option<(u32, u64)>; 2],
}

/// Datagrams of data with the same header.
struct Run<'t> {
    bytes: &'t [u8],
    segment: usize,
    /// The first without its header.
    first: &'t [u8],
    packets: u64,
}

impl<'a> Forwarder<'a> {
    pub fn new(endpoints: &'a Endpoints, binder: &'a Binder) -> Self {
        Self {
            endpoints,
            binder,
            limiter: None,
            may_bridge: false,
            is_draining: false,
            busy: Vec::new(),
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
                self.data(
                    from,
                    header.vni,
                    Run { bytes: &train[..bytes], segment, first: packet, packets },
                    now,
                )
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
    fn data(&mut self, from: &UdpPath, vni: u32, run: Run<'_>, now: Moment) -> Result<Verdict, PeerDrop> {
        let (first, packets, bytes) = (run.first, run.packets, run.bytes.len() as u64);
        let cached = match self.cache.get_mut(&vni) {
            Some(cached) if cached.is_current() => cached,
            _ => Self::look_up(&mut self.cache, self.endpoints, vni, now).ok_or(PeerDrop::UnknownVni)?,
        };
        let paths = &cached.bindings.paths;
        let is_source = |path: &Option<UdpPath>| path.as_ref().is_some_and(|path| path.remote == from.remote);
        let side = paths.iter().position(is_source).ok_or(PeerDrop::UnboundSource)?;
        if self.is_draining && looks_like_disco(first) {
            return Err(PeerDrop::Draining);
        }
        let (has_moved, udp) = (paths[side] != Some(*from), paths[1 - side]);
        let mut verdict = udp.map(Verdict::Forward);
        if self.may_bridge && cached.bindings.is_tied {
            let is_steered = &cached.endpoint.is_steered;
            if first.len() >= BULK_BYTES && !is_steered.load(Relaxed) && !is_steered.swap(true, Relaxed) {
                self.busy.push(cached.endpoint.clone());
            }
            if udp.is_none() || cached.bindings.ways != [Way::Udp; 2] {
                cached.listen(side, &run);
                verdict = cached.bridge(side, first).or(verdict);
            }
        }
        let verdict = verdict.ok_or(PeerDrop::PeerUnbound)?;
        if has_moved {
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
        Ok(verdict)
    }

    /// The endpoint of a verdict in this batch.
    #[inline]
    pub fn endpoint(&self, vni: u32) -> Option<&Endpoint> {
        self.cache.get(&vni).map(|cached| &*cached.endpoint)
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
        Some(cache.entry(vni).or_insert(CachedEndpoint {
            endpoint,
            bindings,
            unsettled: [(0, 0); 2],
            counters: [None; 2],
        }))
    }
}

impl CachedEndpoint {
    /// The verdict, if what `side` has sent goes over DERP.
    fn bridge(&self, side: usize, first: &[u8]) -> Option<Verdict> {
        let udp = self.bindings.paths[1 - side];
        let is_wanted = match (udp, disco::split(first)) {
            // Disco stays on UDP, so that the client keeps the path.
            (Some(_), disco) => disco.is_none() && self.bindings.ways[side] == Way::Bridged,
            // The half bridge can return only a stock client's pong, so it carries only such a client's ping.
            (None, Some((sender, _))) => sender == self.endpoint.keys[side] && first.len() >= PING_LEN,
            (None, None) => true,
        };
        let derp = self.endpoint.account(1 - side).filter(|_| is_wanted)?.route()?;
        Some(Verdict::Bridge { vni: self.endpoint.vni, side, derp, udp })
    }

    /// Counts a run's acknowledgements, and the gaps in its counters.
    fn listen(&mut self, side: usize, run: &Run<'_>) {
        let (mut numbered, mut came, mut acknowledgements) = (0, 0, 0);
        for packet in run.bytes.chunks(run.segment.max(1)).filter_map(|datagram| datagram.get(HEADER_LEN..)) {
            let Some((index, counter)) = wireguard::counter(packet) else { continue };
            acknowledgements += u64::from(packet.len() <= ACKNOWLEDGEMENT_BYTES);
            came += 1;
            match self.counters[side] {
                // It was overtaken, and is among the numbered already.
                Some((known, highest)) if known == index && counter <= highest => continue,
                Some((known, highest)) if known == index && counter - highest <= LONGEST_GAP => {
                    numbered += counter - highest
                }
                _ => numbered += 1,
            }
            self.counters[side] = Some((index, counter));
        }
        let heard = &self.endpoint.heard[side];
        heard.numbered.add(numbered);
        heard.came.add(came);
        heard.acknowledgements.add(acknowledgements);
    }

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
