//! One shard's part of the peer relay: it carries out the forwarder's verdicts.

use std::convert::Infallible;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::{Moment, Tally, UdpPath};
use relayd_derp::Pong;
use relayd_peer::{Forwarder, PeerDrop, StunServer, Verdict};
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, Train};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{Endpoints, Route};
use relayd_steering::BULK_BYTES;
use relayd_wire::disco::looks_like_disco;
use relayd_wire::geneve::{HEADER_LEN, Header, PROTOCOL_DISCO};
use relayd_wire::stun::{BindingResponse, PADDED_LEN};
use tokio::sync::mpsc;

use super::advertise::{ProbeDrop, Probes};
use super::bridge::Bridge;
use crate::Bridging;
use crate::dataplane::derp::Entrance;
use crate::dataplane::udp::{Batch, Counters, Handler};

pub(super) struct RelayHandler<'s> {
    pub forwarder: Forwarder<'s>,
    pub bridge: &'s Bridge,
    pub entrance: Entrance,
    pub limiter: &'s Limiter,
    pub endpoints: &'s Endpoints,
    pub last_bind: &'s AtomicU64,
    pub stun: &'s StunServer,
    pub probes: &'s Probes,
    pub probe_drops: &'s Tally<ProbeDrop>,
}

impl Handler for RelayHandler<'_> {
    type Drop = PeerDrop;

    #[inline]
    fn begin_batch(&mut self) {
        self.forwarder.limiter = self.limiter.if_on();
        self.forwarder.may_bridge = self.bridge.mode.load() != Bridging::Off;
        self.forwarder.is_draining = self.bridge.is_draining.load(Relaxed);
    }

    #[inline]
    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, PeerDrop>) {
        let Train { from, segment, .. } = *train;
        match self.forwarder.judge(&from, &mut train.bytes, segment, batch.now) {
            (run, Verdict::Forward(to)) => batch.forward(&to, run, segment),
            (run, Verdict::Bridge { vni, side, derp, udp }) => {
                self.cross(&Crossing { vni, side, from, derp, udp }, run, segment, batch)
            }
            // A STUN response reads as data for no endpoint, so it is looked for only here, off the data's path.
            (run, Verdict::Drop(_)) if BindingResponse::parse(run).is_some() => {
                self.take_responses(&from, run, segment)
            }
            (run, Verdict::Drop(why)) => {
                // `relayd doctor` tests this port with a request that is longer than any reply.
                let now = batch.now;
                let answer = |out: &mut _| self.stun.answer(from.remote, run, now, out);
                if run.len() < PADDED_LEN || batch.reply(from, answer).is_err() {
                    batch.discard(why, run, segment);
                }
            }
            (_, Verdict::Reply(challenge)) => {
                let Ok(()) = batch.reply(from, |out| {
                    out.extend(challenge);
                    Ok::<_, Infallible>(())
                });
            }
            (_, Verdict::Bound { vni, side }) => {
                // The doctor on this host binds too, without crossing the firewall. Its endpoint has no owner.
                if self.endpoints.get(vni).is_some_and(|endpoint| endpoint.owner.is_some()) {
                    self.last_bind.store(batch.now.as_micros(), Relaxed);
                }
                tracing::debug!(vni, side, address = %from.remote, "endpoint bound")
            }
        }
    }

    #[inline]
    fn end_batch(&mut self, _: &Receiver, _: &mut Sender, now: Moment) {
        self.forwarder.settle(now);
        if !self.entrance.is_empty() {
            self.entrance.flush();
        }
        if !self.forwarder.busy.is_empty() {
            self.bridge.take(&mut self.forwarder.busy);
        }
    }
}

impl RelayHandler<'_> {
    /// Takes the Geneve header off each datagram, and gives the rest to the receiver as a packet from the sender's key.
    #[inline(never)]
    fn cross<'a>(
        &mut self,
        crossing: &Crossing,
        run: &'a [u8],
        segment: usize,
        batch: &mut Batch<'a, PeerDrop>,
    ) {
        let &Crossing { vni, side, from, derp, udp } = crossing;
        let accounts = self.forwarder.endpoint(vni).and_then(|it| it.account(side).zip(it.account(1 - side)));
        let Some((sender, receiver)) = accounts else {
            return batch.discard(PeerDrop::UnknownVni, run, segment);
        };
        let (mut packets, mut bytes) = (0, 0);
        for datagram in run.chunks(segment.max(1)) {
            let Some(packet) = datagram.get(HEADER_LEN..) else {
                batch.discard(PeerDrop::TrainTail, datagram, segment);
                continue;
            };
            let is_disco = looks_like_disco(packet);
            if let Some(udp) = udp.filter(|_| is_disco || packet.len() < BULK_BYTES) {
                batch.forward(&udp, datagram, datagram.len());
                continue;
            }
            if is_disco {
                // Without pongs it goes back to its own DERP connection.
                if !self.bridge.allows_half(sender.key, from.remote.ip(), batch.now) {
                    batch.discard(PeerDrop::PeerUnbound, datagram, segment);
                    continue;
                }
                sender.await_pong(receiver.key, Some(vni), batch.now);
            }
            self.entrance.post(sender, receiver, derp, packet);
            packets += 1;
            bytes += datagram.len() as u64;
        }
        self.bridge.carried.add(packets, bytes);
    }

    #[cold]
    fn take_responses(&self, from: &UdpPath, run: &[u8], segment: usize) {
        for response in run.chunks(segment).map(BindingResponse::parse) {
            if let Err(why) = response
                .ok_or(ProbeDrop::Stray)
                .and_then(|response| self.probes.accept(from.remote, response))
            {
                self.probe_drops.add(why, 1);
            }
        }
    }
}

/// A run that goes over DERP.
struct Crossing {
    vni: u32,
    /// The sending side, and its path.
    side: usize,
    from: UdpPath,
    derp: Route,
    /// The receiver's path. The half bridge has none.
    udp: Option<UdpPath>,
}

/// Sends the half bridge's pongs back by UDP, as if the other side had.
pub(super) async fn return_pongs(
    pongs: Option<mpsc::Receiver<Pong>>,
    endpoints: &Endpoints,
    socket: &BatchSocket,
    counters: &Counters<PeerDrop>,
) {
    let Some(mut pongs) = pongs else { return };
    let mut sender = Sender::default();
    while let Some(Pong { vni, to, packet }) = pongs.recv().await {
        let path = endpoints.get(vni).and_then(|endpoint| {
            let side =
                (0..2).find(|&side| endpoint.account(side).is_some_and(|account| account.key == to))?;
            endpoint.snapshot().paths[side]
        });
        let Some(path) = path else {
            counters.drops.add(PeerDrop::UnknownVni, 1);
            continue;
        };
        let datagram =
            [&Header { control: false, protocol: PROTOCOL_DISCO, vni }.to_bytes()[..], &packet].concat();
        let mut sending = sender.begin(socket, &counters.forwarded, &counters.io_drops);
        sending.push(&path, &datagram, datagram.len());
        sending.finish();
    }
}
