//! The loops that a shard runs for its UDP sockets.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use relayd_common::UdpPath;
use relayd_common::limits::udp::{STUN_REQUEST_BYTES, TRAIN_BYTES};
use relayd_peer::{Forwarder, PeerDrop, Verdict};
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, Train};
use relayd_wire::stun::BindingResponse;

use super::{ProbeDrop, ServiceCounters, ShardSockets, Udp};
use crate::context::Context;

/// Starts the loops on this thread. They end when its runtime is dropped.
pub(crate) fn serve_shard(context: &Arc<Context>, shard: usize, sockets: ShardSockets) -> io::Result<()> {
    if let Some(socket) = sockets.peer_relay {
        if shard == 0 {
            context.udp.probes.lend_socket(socket.try_clone()?);
        }
        let receiver = Receiver::new(context.driver, TRAIN_BYTES)?;
        let watched = context.udp.counters[shard].peer_relay.overflows.watch(&socket)?;
        let (context, socket) = (context.clone(), BatchSocket::new(socket)?);
        spawn_vital(move || async move {
            relay(context, shard, socket, receiver).await;
            drop(watched);
        });
    }
    if let Some(socket) = sockets.stun {
        let receiver = Receiver::new(context.driver, STUN_REQUEST_BYTES)?;
        let watched = context.udp.counters[shard].stun.overflows.watch(&socket)?;
        let (context, socket) = (context.clone(), BatchSocket::new(socket)?);
        spawn_vital(move || async move {
            answer_stun(context, shard, socket, receiver).await;
            drop(watched);
        });
    }
    Ok(())
}

async fn relay(context: Arc<Context>, shard: usize, socket: BatchSocket, mut receiver: Receiver) {
    let (forwarded, counters) =
        (&context.udp.counters[shard].forwarded, &context.udp.counters[shard].peer_relay);
    let mut forwarder = Forwarder::new(&context.table.endpoints, &context.udp.binder);
    let (mut sender, mut replies) = (Sender::default(), Replies::default());
    while receiver.receive(&socket, &counters.io_drops).await.is_ok() {
        let now = context.clock.now();
        forwarder.limiter = context.metering.limiter.if_on();
        let mut sending = sender.begin(&socket, forwarded, &counters.io_drops);
        for Train { from, mut bytes, segment } in receiver.trains() {
            loop {
                match forwarder.judge(&from, &mut bytes, segment, now) {
                    (run, Verdict::Forward(to)) => sending.push(&to, run, segment),
                    (run, Verdict::Drop(why)) => reject(&context.udp, shard, &from, run, segment, why),
                    (_, Verdict::Reply(challenge)) => {
                        replies.bytes.extend(challenge);
                        replies.address_last(from);
                    }
                    (_, Verdict::Bound { vni, side }) => {
                        tracing::debug!(vni, side, address = %from.remote, "endpoint bound")
                    }
                }
                if bytes.is_empty() {
                    break;
                }
            }
        }
        sending.finish();
        forwarder.settle(now);
        replies.send(&mut sender, &socket, counters);
    }
}

/// A STUN response reads as data for no endpoint, so it is looked for only here, off the data's path.
#[cold]
fn reject(udp: &Udp, shard: usize, from: &UdpPath, run: &[u8], segment: usize, why: PeerDrop) {
    let counters = &udp.counters[shard];
    if BindingResponse::parse(run).is_none() {
        return counters.peer_relay.drops.add(why, run.len().div_ceil(segment.max(1)).max(1) as u64);
    }
    for response in run.chunks(segment.max(1)).map(BindingResponse::parse) {
        let accepted =
            response.ok_or(ProbeDrop::Stray).and_then(|response| udp.probes.accept(from.remote, response));
        if let Err(why) = accepted {
            counters.probe_drops.add(why, 1);
        }
    }
}

async fn answer_stun(context: Arc<Context>, shard: usize, socket: BatchSocket, mut receiver: Receiver) {
    let counters = &context.udp.counters[shard].stun;
    let (mut sender, mut replies) = (Sender::default(), Replies::default());
    while receiver.receive(&socket, &counters.io_drops).await.is_ok() {
        let now = context.clock.now();
        for Train { from, bytes, .. } in receiver.trains() {
            match context.udp.stun.answer(from.remote, bytes, now, &mut replies.bytes) {
                Ok(()) => {
                    let family = usize::from(from.remote.ip().to_canonical().is_ipv6());
                    context.udp.counters[shard].stun_families[family].add(1);
                    replies.address_last(from);
                }
                Err(why) => counters.drops.add(why, 1),
            }
        }
        replies.send(&mut sender, &socket, counters);
    }
}

/// The datagrams that the relay itself wrote during one batch: at most one for each that it received.
#[derive(Default)]
struct Replies {
    bytes: Vec<u8>,
    addressed: Vec<(UdpPath, Range<usize>)>,
}

impl Replies {
    /// Makes a reply of the bytes that were added since the last one.
    fn address_last(&mut self, to: UdpPath) {
        let start = self.addressed.last().map_or(0, |(_, range)| range.end);
        self.addressed.push((to, start..self.bytes.len()));
    }

    fn send<R>(&mut self, sender: &mut Sender, socket: &BatchSocket, counters: &ServiceCounters<R>) {
        if self.addressed.is_empty() {
            return;
        }
        let mut sending = sender.begin(socket, &counters.replies, &counters.io_drops);
        for (to, range) in self.addressed.drain(..) {
            sending.push(&to, &self.bytes[range.clone()], range.len());
        }
        sending.finish();
        self.bytes.clear();
    }
}
