//! Clients for the WireGuard hub and forwarder. The relay reads only headers, so these imitate only those.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use relayd_benches::Result;
use relayd_load::{DatagramPair, SOCKET_BYTES};
use relayd_runtime::udp::{SocketOptions, bind_group};
use relayd_wire::wireguard::DATA_PREFIX_LEN;
use relayd_wireguard::Mac1;

/// The hub has this many groups, each of two members.
pub const PAIRS: u8 = 50;

pub fn member_key(pair: u8, side: u8) -> [u8; 32] {
    [2 * pair + side; 32]
}

fn open(address: SocketAddr, count: usize) -> io::Result<Vec<UdpSocket>> {
    let (_, sockets) = bind_group(
        address,
        count,
        SocketOptions { buffer_bytes: SOCKET_BYTES, trains: true, may_fragment: false },
    )?;
    let blocking = |socket: UdpSocket| {
        socket
            .set_nonblocking(false)
            .and(socket.set_read_timeout(Some(Duration::from_secs(2))))
            .map(|()| socket)
    };
    sockets.into_iter().map(UdpSocket::from).map(blocking).collect()
}

/// Each has its own IP address, because the hub limits handshakes by that.
fn client(number: u8, relay: SocketAddr) -> io::Result<UdpSocket> {
    let socket = open((Ipv4Addr::new(127, 1, 0, number + 1), 0).into(), 1)?.remove(0);
    socket.connect(relay).map(|()| socket)
}

fn data(index: u32) -> ([u8; DATA_PREFIX_LEN], Vec<u8>) {
    let prefix = (u64::from(index) << 32 | 4).to_le_bytes();
    (prefix, [&prefix[..], &[0; 24]].concat())
}

fn pass(from: &UdpSocket, to: &UdpSocket, datagram: &[u8]) -> io::Result<()> {
    let mut buffer = [0; 256];
    from.send(datagram)?;
    while to.recv(&mut buffer).map(|length| buffer[..length] != *datagram)? {}
    Ok(())
}

/// Two members with `sessions` sessions between them.
pub fn through_hub(hub: SocketAddr, pair: u8, sessions: u32) -> io::Result<DatagramPair> {
    let sender = client(2 * pair, hub)?;
    let receiver = client(2 * pair + 1, hub)?;
    let [for_sender, for_receiver] = [0, 1].map(|side| Mac1::of(&member_key(pair, side)));
    receiver.send(&for_sender.imitate(&[1, 0], 148))?;
    let first = u32::from(pair + 1) << 16;
    for index in first..first + sessions {
        pass(&sender, &receiver, &for_receiver.imitate(&[1, index], 148))?;
        pass(&receiver, &sender, &for_sender.imitate(&[2, index, index], 92))?;
        pass(&sender, &receiver, &data(index).1)?;
        pass(&receiver, &sender, &data(index).1)?;
    }
    Ok(DatagramPair { sender, receiver, relay: hub, header: data(first).0 })
}

/// The server behind a forwarded port: a socket for each client, all on one port.
pub struct Target {
    pub address: SocketAddr,
    unused: Vec<UdpSocket>,
}

impl Target {
    pub fn new(clients: usize) -> Result<Self> {
        let unused = open(([127, 0, 0, 1], 0).into(), clients)?;
        let address = unused[0].local_addr()?;
        Ok(Self { address, unused })
    }

    pub fn through_forwarder(self, relay: SocketAddr) -> io::Result<Vec<DatagramPair>> {
        let mut pairs = Vec::new();
        let mut unused = self.unused;
        while !unused.is_empty() {
            let number = unused.len() as u8;
            let (sender, (header, datagram)) = (client(number, relay)?, data(number.into()));
            sender.send(&datagram)?;
            let (receiver, upstream) = first_to_hear(&mut unused)?;
            receiver.connect(upstream)?;
            pass(&receiver, &sender, &datagram)?;
            pairs.push(DatagramPair { sender, receiver, relay, header });
        }
        Ok(pairs)
    }
}

/// The kernel gives a new client to any one of the sockets that are not connected.
fn first_to_hear(sockets: &mut Vec<UdpSocket>) -> io::Result<(UdpSocket, SocketAddr)> {
    for place in (0..sockets.len()).cycle().take(2000) {
        sockets[place].set_nonblocking(true)?;
        let heard = sockets[place].recv_from(&mut [0; 256]);
        sockets[place].set_nonblocking(false)?;
        match heard {
            Ok((_, from)) => return Ok((sockets.swap_remove(place), from)),
            Err(_) => std::thread::sleep(Duration::from_millis(1)),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}
