use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use relayd_common::offload::{Gso, LiveOffloads, Offloads, TRAIN_BYTES};
use relayd_common::{Reason, Tally, UdpPath, Volume};

use super::socket::set_option;
use super::*;
use crate::Driver;

const OPTIONS: SocketOptions = SocketOptions { buffer_bytes: 1 << 20, trains: true, may_fragment: false };

struct Rig {
    socket: BatchSocket,
    address: SocketAddr,
    sent: Volume,
    drops: Tally<IoDrop>,
}

impl Rig {
    fn new(address: &str) -> Self {
        let (address, mut sockets) = bind_group(address.parse().unwrap(), 1, OPTIONS).unwrap();
        let socket = BatchSocket::new(sockets.remove(0)).unwrap();
        Self { socket, address, sent: Volume::default(), drops: Tally::default() }
    }

    fn send(&self, datagrams: &[(SocketAddr, Vec<u8>)]) {
        let mut sender = Sender::default();
        let mut sending = sender.begin(&self.socket, &self.sent, &self.drops);
        for (to, bytes) in datagrams {
            sending.push(&UdpPath::from(*to), bytes, bytes.len());
        }
        sending.finish();
    }

    /// The next `count` datagrams, in the trains that they arrive in.
    async fn trains(&self, count: usize, message_bytes: usize) -> Vec<Vec<Vec<u8>>> {
        let (mut receiver, mut trains) = (Receiver::new(Driver::Epoll, message_bytes).unwrap(), Vec::new());
        while trains.iter().map(Vec::len).sum::<usize>() < count {
            let batch = receiver.receive(&self.socket, &self.drops);
            tokio::time::timeout(Duration::from_secs(20), batch).await.unwrap().unwrap();
            trains.extend(receiver.trains().map(|train| match train.bytes {
                [] => vec![Vec::new()],
                bytes => bytes.chunks(train.segment).map(<[u8]>::to_vec).collect(),
            }));
        }
        trains
    }

    fn lost(&self) -> Vec<u64> {
        IoDrop::ALL.iter().map(|&why| self.drops.get(why)).collect()
    }
}

fn addressed_to(datagrams: &[(SocketAddr, Vec<u8>)], rig: &Rig) -> Vec<Vec<u8>> {
    datagrams.iter().filter(|(to, _)| *to == rig.address).map(|(_, bytes)| bytes.clone()).collect()
}

#[tokio::test]
async fn joins_interleaved_singles_into_one_train_for_each_destination() {
    let [from, a, b] = ["127.0.0.1:0"; 3].map(Rig::new);
    let datagrams: Vec<_> = (0..20).map(|n| ([a.address, b.address][n % 2], vec![n as u8; 100])).collect();
    from.send(&datagrams);
    for rig in [a, b] {
        assert_eq!(rig.trains(10, TRAIN_BYTES).await, [addressed_to(&datagrams, &rig)]);
    }
}

#[tokio::test]
async fn keeps_the_boundaries_and_the_order_of_any_mix_of_sizes() {
    let [from, a, b] = ["127.0.0.1:0"; 3].map(Rig::new);
    let mut seed = 1u32;
    let mut pick = |count: usize| {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (seed >> 16) as usize % count
    };
    let palettes: [&[usize]; 4] = [&[20], &[0, 1, 7, 300], &[500, 500, 500, 499], &[9, 9, 9, 9, 9, 10]];
    for round in 0..40 {
        let sizes = palettes[round % 4];
        let datagram = |n| ([a.address, b.address][pick(4) / 3], vec![n; sizes[pick(sizes.len())]]);
        let datagrams: Vec<_> = (0..200).map(datagram).collect();
        from.send(&datagrams);
        for rig in [&a, &b] {
            let expected = addressed_to(&datagrams, rig);
            assert_eq!(rig.trains(expected.len(), TRAIN_BYTES).await.concat(), expected);
        }
    }
    assert_eq!((from.sent.packets.get(), from.lost()), (8000, vec![0; 3]));
}

#[tokio::test]
async fn splits_what_is_too_large_for_one_send() {
    let [from, to] = ["127.0.0.1:0"; 2].map(Rig::new);
    let datagrams: Vec<_> = (0..3).map(|n| (to.address, vec![n; 30_000])).collect();
    from.send(&datagrams);
    assert_eq!(to.trains(3, TRAIN_BYTES).await.iter().map(Vec::len).collect::<Vec<_>>(), [2, 1]);
}

#[tokio::test]
async fn sends_a_refused_train_singly_and_segments_the_next() {
    let [from, to] = ["127.0.0.1:0"; 2].map(Rig::new);
    let datagrams: Vec<_> = (0..5).map(|n| (to.address, vec![n; if n < 4 { 100 } else { 60 }])).collect();
    // The kernel refuses to segment for a socket that sends no checksums.
    for (no_checksums, trains) in [(1, 5), (0, 1)] {
        set_option(&from.socket.io, libc::SOL_SOCKET, libc::SO_NO_CHECK, no_checksums).unwrap();
        from.send(&datagrams);
        let received = to.trains(5, TRAIN_BYTES).await;
        assert_eq!((received.len(), received.concat()), (trains, addressed_to(&datagrams, &to)));
    }
    assert_eq!((from.sent.packets.get(), from.sent.bytes.get(), from.lost()), (10, 920, vec![0; 3]));
}

#[tokio::test]
async fn sends_only_the_trains_that_the_offloads_allow() {
    let offloads = Arc::new(LiveOffloads::new(Offloads::ALL));
    let [from, to] = ["127.0.0.1:0"; 2].map(Rig::new);
    let from = Rig { socket: from.socket.within(offloads.clone()), ..from };
    for (gso, expected) in [(Gso::On, &[3, 3][..]), (Gso::Unequal, &[3, 1, 1, 1]), (Gso::Off, &[1; 6])] {
        offloads.follow_control(Offloads { gso, gro: true });
        let mut sender = Sender::default();
        let mut sending = sender.begin(&from.socket, &from.sent, &from.drops);
        sending.push(&to.address.into(), &[1; 201], 100);
        sending.push(&to.address.into(), &[2; 300], 100);
        sending.finish();
        assert_eq!(to.trains(6, TRAIN_BYTES).await.iter().map(Vec::len).collect::<Vec<_>>(), expected);
    }
}

#[tokio::test]
async fn a_train_that_waits_while_gro_goes_off_stays_whole() {
    let offloads = Arc::new(LiveOffloads::new(Offloads::ALL));
    let [from, to] = ["127.0.0.1:0"; 2].map(Rig::new);
    let to = Rig { socket: to.socket.within(offloads.clone()), ..to };
    let datagrams: Vec<_> = (0..5).map(|n| (to.address, vec![n; 100])).collect();
    for (gro, trains) in [(false, 1), (true, 5), (true, 1)] {
        from.send(&datagrams);
        offloads.follow_control(Offloads { gso: Gso::On, gro });
        let received = to.trains(5, TRAIN_BYTES).await;
        assert_eq!((received.len(), received.concat()), (trains, addressed_to(&datagrams, &to)));
    }
}

#[tokio::test]
async fn one_bad_datagram_is_counted_and_costs_the_others_nothing() {
    let [from, to] = ["127.0.0.1:0"; 2].map(Rig::new);
    let port_zero = SocketAddr::new(to.address.ip(), 0);
    from.send(&[(to.address, vec![1]), (port_zero, vec![2]), (to.address, vec![3; 101])]);
    from.send(&[(to.address, vec![4])]);
    assert_eq!(to.trains(2, 100).await.concat(), [[1], [4]]);
    assert_eq!((from.lost(), to.lost()), (vec![0, 0, 1], vec![1, 0, 0]));
}

#[test]
fn a_group_shares_its_port_within_itself_and_with_no_other() {
    let (address, sockets) = bind_group("127.0.0.1:0".parse().unwrap(), 2, OPTIONS).unwrap();
    assert_eq!(bind_group(address, 2, OPTIONS).unwrap_err().kind(), std::io::ErrorKind::AddrInUse);
    for _ in 0..64 {
        UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"x", address).unwrap();
    }
    for socket in sockets.into_iter().map(UdpSocket::from) {
        socket.set_nonblocking(false).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        assert_eq!(socket.recv(&mut [0; 8]).unwrap(), 1);
    }
}
