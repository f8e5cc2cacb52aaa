//! The client's datagrams as quinn's UDP socket.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSliceMut};
use std::net::{Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use hashlink::LruCache;
use parking_lot::Mutex;
use quinn::udp::{RecvMeta, Transmit};
use quinn::{AsyncUdpSocket, UdpPoller};
use relayd_wire::key::NodeKey;

use crate::inbox::Inbox;
use crate::losses::Loss;
use crate::outbox::Overflow;
use crate::shared::{STREAM_MARK, Shared};

/// Keys whose address is remembered. One that is forgotten comes back with its next packet.
const ADDRESSES: usize = 16_384;
/// Packets that quinn may hand over at once.
const TRAIN: usize = 10;

pub(super) struct Socket {
    shared: Arc<Shared>,
    /// It is secret, so nobody can make a key that has another's address.
    hasher: RandomState,
    keys: Mutex<LruCache<SocketAddr, NodeKey>>,
    /// A transmit's packets, each with its mark.
    marked: Mutex<Vec<u8>>,
}

impl Socket {
    pub fn new(shared: Arc<Shared>) -> Self {
        shared.stream_inbox.get_or_init(Inbox::default);
        Self {
            shared,
            hasher: RandomState::new(),
            keys: Mutex::new(LruCache::new(ADDRESSES)),
            marked: Mutex::default(),
        }
    }

    /// A made-up address, which never reaches the network.
    pub fn address_of(&self, key: NodeKey) -> SocketAddr {
        let address = made_up(self.hasher.hash_one(key));
        self.keys.lock().insert(address, key);
        address
    }

    pub fn key_at(&self, address: SocketAddr) -> Option<NodeKey> {
        self.keys.lock().get(&address).copied()
    }

    pub fn count(&self, loss: Loss) {
        self.shared.losses.add(loss, None, 1);
    }
}

fn made_up(number: u64) -> SocketAddr {
    (Ipv6Addr::from_bits(0xfd00 << 112 | u128::from(number)), 443).into()
}

// The default `may_fragment` keeps quinn to packets of 1,200 bytes, which every UDP path carries with their mark.
impl AsyncUdpSocket for Socket {
    fn create_io_poller(self: Arc<Self>) -> Pin<Box<dyn UdpPoller>> {
        Box::pin(AlwaysWritable)
    }

    /// A full queue drops packets, as a router's does, and QUIC slows down and sends them again.
    fn try_send(&self, transmit: &Transmit) -> io::Result<()> {
        let Some(to) = self.key_at(transmit.destination) else {
            self.count(Loss::Disconnected);
            return Ok(());
        };
        let segment = transmit.segment_size.unwrap_or(transmit.contents.len()).max(1);
        let mut marked = self.marked.lock();
        marked.clear();
        for packet in transmit.contents.chunks(segment) {
            marked.extend_from_slice(STREAM_MARK);
            marked.extend_from_slice(packet);
        }
        let refused =
            self.shared.try_send_all(to, marked.chunks(STREAM_MARK.len() + segment), Overflow::Drops);
        self.shared.losses.add(Loss::SendQueueFull, Some(to), refused);
        Ok(())
    }

    fn poll_recv(
        &self,
        cx: &mut Context,
        buffers: &mut [IoSliceMut<'_>],
        meta: &mut [RecvMeta],
    ) -> Poll<io::Result<usize>> {
        let Some(inbox) = self.shared.stream_inbox.get() else { return Poll::Pending };
        let taken = inbox.poll_take(Some(cx.waker()), |queue| {
            let mut count = 0;
            while count < buffers.len().min(meta.len())
                && let Some((from, packet)) = queue.pop()
            {
                let len = packet.len();
                let Some(buffer) = buffers[count].get_mut(..len) else {
                    self.count(Loss::TooLarge);
                    continue;
                };
                buffer.copy_from_slice(packet);
                meta[count] =
                    RecvMeta { addr: self.address_of(from), len, stride: len, ecn: None, dst_ip: None };
                count += 1;
            }
            Some(count)
        });
        taken.map(|count| count.ok_or(io::ErrorKind::NotConnected.into()))
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(made_up(0))
    }

    fn max_transmit_segments(&self) -> usize {
        TRAIN
    }
}

impl fmt::Debug for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Socket")
    }
}

#[derive(Debug)]
struct AlwaysWritable;

impl UdpPoller for AlwaysWritable {
    fn poll_writable(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
