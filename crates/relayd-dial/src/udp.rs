//! A UDP socket that sends and receives trains of datagrams (GSO and GRO) where the system can, and allocates nothing.

use std::cell::RefCell;
use std::io::{self, IoSliceMut};
use std::net::SocketAddr;

use quinn_udp::{RecvMeta, Transmit, UdpSocketState};
use relayd_common::offload::{Gso, Offloads, SEND_BYTES, TRAIN_BYTES};
use tokio::io::Interest;
use tokio::net::UdpSocket;

/// Datagrams or trains that one system call receives.
const MESSAGES: usize = 16;
/// What a socket asks of the kernel, in each direction. WireGuard sends in bursts.
const SOCKET_BYTES: usize = 4 << 20;

thread_local! {
    /// The train that is being put together.
    static TRAIN: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

pub struct TrainSocket {
    socket: UdpSocket,
    state: UdpSocketState,
    may_segment: bool,
}

/// Room for what one call receives. Sockets that are read in turn can share it.
pub struct Arrivals {
    bytes: Vec<u8>,
    messages: [RecvMeta; MESSAGES],
    count: usize,
}

impl Default for Arrivals {
    fn default() -> Self {
        Self { bytes: vec![0; MESSAGES * TRAIN_BYTES], messages: Default::default(), count: 0 }
    }
}

impl Arrivals {
    /// Each datagram and its source.
    pub fn iter(&self) -> impl Iterator<Item = (SocketAddr, &[u8])> {
        let messages = self.messages[..self.count].iter().zip(self.bytes.chunks(TRAIN_BYTES));
        messages.flat_map(|(message, room)| {
            let datagrams = room[..message.len.min(room.len())].chunks(message.stride.max(1));
            datagrams.chain((message.len == 0).then_some(&[][..])).map(|datagram| (message.addr, datagram))
        })
    }
}

impl TrainSocket {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = std::net::UdpSocket::bind(address)?;
        let state = UdpSocketState::new((&socket).into())?;
        // If these fail the default sizes stay, which only drop more in a burst.
        let _ = state.set_recv_buffer_size((&socket).into(), SOCKET_BYTES);
        let _ = state.set_send_buffer_size((&socket).into(), SOCKET_BYTES);
        // With CAP_NET_ADMIN, this passes the host's limit.
        #[cfg(target_os = "linux")]
        let _ = nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::RcvBufForce, &SOCKET_BYTES);
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let may_segment = Offloads::of_kernel(&release).gso == Gso::On;
        Ok(Self { socket: UdpSocket::from_std(socket)?, state, may_segment })
    }

    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    pub async fn readable(&self) -> io::Result<()> {
        self.socket.readable().await
    }

    /// Replaces `arrivals` by what is waiting, which may be nothing.
    pub fn try_receive(&self, arrivals: &mut Arrivals) -> io::Result<()> {
        let mut rooms = arrivals.bytes.chunks_mut(TRAIN_BYTES);
        let mut rooms: [_; MESSAGES] =
            std::array::from_fn(|_| IoSliceMut::new(rooms.next().unwrap_or_default()));
        let receive = || self.state.recv((&self.socket).into(), &mut rooms, &mut arrivals.messages);
        let received = self.socket.try_io(Interest::READABLE, receive);
        arrivals.count = received.as_ref().copied().unwrap_or(0);
        match received {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
            _ => Ok(()),
        }
    }

    /// Sends one datagram, and waits for room.
    pub async fn send(&self, to: SocketAddr, header: &[u8], payload: &[u8]) -> io::Result<()> {
        let try_send = || {
            let mut outcome = Ok(());
            self.try_send_all(to, header, [payload], |error, _| outcome = Err(error.kind().into()));
            outcome
        };
        self.socket.async_io(Interest::WRITABLE, try_send).await
    }

    pub fn try_send(&self, to: SocketAddr, datagram: &[u8]) -> io::Result<()> {
        self.transmit(to, datagram, None)
    }

    /// Sends each payload behind `header`, in as few calls as their sizes allow. `refused` hears of each that did not leave.
    pub fn try_send_all<'a>(
        &self,
        to: SocketAddr,
        header: &[u8],
        payloads: impl IntoIterator<Item = &'a [u8]>,
        mut refused: impl FnMut(&io::Error, &[u8]),
    ) {
        let mut payloads = payloads.into_iter().peekable();
        let mut train = TRAIN.take();
        while let Some(first) = payloads.next() {
            let segment = header.len() + first.len();
            let most = if self.may_segment { self.state.max_gso_segments() } else { 1 };
            let most = most.min(SEND_BYTES / segment.max(1));
            let (mut count, mut next) = (0, Some(first));
            train.clear();
            while let Some(payload) = next {
                train.extend_from_slice(header);
                train.extend_from_slice(payload);
                count += 1;
                // Only the last of a train may be shorter.
                let goes_on = count < most && payload.len() == first.len();
                next = payloads.next_if(|next| goes_on && (1..=first.len()).contains(&next.len()));
            }
            match self.transmit(to, &train, (count > 1).then_some(segment)) {
                Ok(()) => {}
                Err(error) if train.is_empty() => refused(&error, &[]),
                Err(error) => {
                    for datagram in train.chunks(segment) {
                        refused(&error, &datagram[header.len()..]);
                    }
                }
            }
        }
        TRAIN.set(train);
    }

    fn transmit(
        &self,
        destination: SocketAddr,
        contents: &[u8],
        segment_size: Option<usize>,
    ) -> io::Result<()> {
        let transmit = Transmit { destination, ecn: None, contents, segment_size, src_ip: None };
        self.state.try_send((&self.socket).into(), &transmit)
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[tokio::test]
    async fn datagrams_of_any_sizes_keep_their_bounds_and_order() {
        let [from, to] = [(); 2].map(|()| TrainSocket::bind(([127, 0, 0, 1], 0).into()).unwrap());
        let (mut random, mut arrivals) = (StdRng::seed_from_u64(1), Arrivals::default());
        for header in [&b""[..], b"header"].repeat(40) {
            let mut sent = Vec::new();
            for _ in 0..3 {
                let size = *[0, 1, 96, 1444].choose(&mut random).unwrap();
                sent.extend((0..random.random_range(1..70)).map(|number| vec![number; size]));
                sent.truncate(90);
            }
            from.try_send_all(
                to.local_addr().unwrap(),
                header,
                sent.iter().map(Vec::as_slice),
                |error, _| panic!("{error}"),
            );
            let mut came = Vec::new();
            while came.len() < sent.len() {
                to.readable().await.unwrap();
                to.try_receive(&mut arrivals).unwrap();
                came.extend(
                    arrivals.iter().map(|(_, datagram)| datagram.strip_prefix(header).unwrap().to_vec()),
                );
            }
            assert!(came == sent);
        }
    }
}
