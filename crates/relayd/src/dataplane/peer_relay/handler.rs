use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use relayd_common::{Moment, Tally, UdpPath};
use relayd_peer::{Forwarder, PeerDrop, StunServer, Verdict};
use relayd_runtime::udp::{Receiver, Sender, Train};
use relayd_sessions::Endpoints;
use relayd_sessions::metering::Limiter;
use relayd_wire::stun::{BindingResponse, PADDED_LEN};

use super::advertise::{ProbeDrop, Probes};
use crate::dataplane::udp::{Batch, Handler};

pub(super) struct RelayHandler<'s> {
    pub forwarder: Forwarder<'s>,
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
    }

    #[inline]
    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, PeerDrop>) {
        let Train { from, segment, .. } = *train;
        match self.forwarder.judge(&from, &mut train.bytes, segment, batch.now) {
            (run, Verdict::Forward(to)) => batch.forward(&to, run, segment),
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
    }
}

impl RelayHandler<'_> {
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
