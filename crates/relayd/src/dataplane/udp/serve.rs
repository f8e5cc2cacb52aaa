//! The loop that serves one UDP socket on one shard: receive a batch, judge each run of it, and send.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use relayd_common::offload::TRAIN_BYTES;
use relayd_common::{Moment, Reason, UdpPath};
use relayd_runtime::udp::{BatchSocket, Receiver, Sender, Sending, Train};
use relayd_sessions::Account;
use relayd_sessions::metering::Limiter;
use relayd_wire::stun::STUN_REQUEST_BYTES;
use socket2::Socket;

use super::port::{Counters, UdpPort, datagrams};

/// One service's logic on one shard.
pub(crate) trait Handler {
    type Drop: Reason;

    fn begin_batch(&mut self) {}

    /// Takes at least one datagram off the front of `train`, and tells `batch` what becomes of it.
    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, Self::Drop>);

    /// After the batch is sent. A handler with sockets of its own sends from `received` here.
    fn end_batch(&mut self, _received: &Receiver, _sender: &mut Sender, _now: Moment) {}
}

/// What a handler can do with the datagrams of one receive call.
pub(crate) struct Batch<'a, R> {
    pub now: Moment,
    limiter: Option<&'a Limiter>,
    counters: &'a Counters<R>,
    sending: Sending<'a>,
    replies: &'a mut Replies,
}

impl<'a, R: Reason> Batch<'a, R> {
    /// Sends a run on unchanged, from the port that it came to.
    #[inline]
    pub fn forward(&mut self, to: &UdpPath, run: &'a [u8], segment: usize) {
        self.sending.push(to, run, segment);
    }

    #[inline]
    pub fn discard(&self, why: R, run: &[u8], segment: usize) {
        self.counters.drops.add(why, datagrams(run, segment));
    }

    /// Says whether the payer's rates and quota let a run pass. If not, it has been counted.
    #[inline]
    pub fn charge(&self, payer: &Arc<Account>, run: &[u8], segment: usize) -> bool {
        self.counters.charge(self.limiter, payer, run, segment, self.now)
    }

    /// Sends the datagram that `write` appends, unless that fails. At most one for each that came.
    pub fn reply<E>(
        &mut self,
        to: UdpPath,
        write: impl FnOnce(&mut Vec<u8>) -> Result<(), E>,
    ) -> Result<(), E> {
        let Replies { bytes, addressed } = self.replies;
        let start = bytes.len();
        write(bytes).map(|()| addressed.push((to, start..bytes.len())))
    }
}

#[derive(Default)]
struct Replies {
    bytes: Vec<u8>,
    addressed: Vec<(UdpPath, Range<usize>)>,
}

/// One shard's socket of a port.
pub(crate) struct ShardSocket {
    pub socket: BatchSocket,
    pub shard: usize,
    /// Keeps the kernel's count of overflows readable.
    _watched: Arc<Socket>,
}

impl ShardSocket {
    /// Call it on the shard. `None` if the service is off.
    pub fn take<R>(port: &UdpPort<R>, shard: usize) -> io::Result<Option<(Self, Receiver)>> {
        let Some(socket) = port.sockets.lock().pop() else { return Ok(None) };
        let message_bytes = if port.spec.forwards { TRAIN_BYTES } else { STUN_REQUEST_BYTES };
        let receiver = Receiver::new(port.env.core.driver, message_bytes)?;
        let _watched = port.counters[shard].overflows.watch(&socket)?;
        let socket = BatchSocket::new(socket)?;
        let socket = if port.spec.forwards { socket.within(port.env.core.offloads.clone()) } else { socket };
        Ok(Some((Self { socket, shard, _watched }, receiver)))
    }

    /// Runs until the shard's runtime is dropped.
    pub async fn serve<H: Handler>(&self, port: &UdpPort<H::Drop>, mut receiver: Receiver, mut handler: H) {
        let counters = &*port.counters[self.shard];
        let mut sender = Sender::default();
        let mut replies = Replies::default();
        while receiver.receive(&self.socket, &counters.io_drops).await.is_ok() {
            let now = port.env.core.clock.now();
            let limiter = port.env.metering.limiter.if_on();
            let sending = sender.begin(&self.socket, &counters.forwarded, &counters.io_drops);
            let mut batch = Batch { now, limiter, counters, sending, replies: &mut replies };
            handler.begin_batch();
            for mut train in receiver.trains() {
                // An empty datagram is judged too.
                handler.judge(&mut train, &mut batch);
                while !train.bytes.is_empty() {
                    handler.judge(&mut train, &mut batch);
                }
            }
            batch.sending.finish();
            handler.end_batch(&receiver, &mut sender, now);
            if !replies.addressed.is_empty() {
                let mut sending = sender.begin(&self.socket, &counters.replies, &counters.io_drops);
                for (to, range) in replies.addressed.drain(..) {
                    sending.push(&to, &replies.bytes[range.clone()], range.len());
                }
                sending.finish();
            }
            replies.bytes.clear();
        }
    }
}
