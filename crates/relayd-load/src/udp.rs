//! A pair of peer-relay clients. What this host's own kernel drops counts as lost.

use std::io;
use std::net::UdpSocket;

use relayd_common::offload::TRAIN_BYTES;
use relayd_common::{Tally, UdpPath, Volume};
use relayd_runtime::Driver;
use relayd_runtime::udp::{BatchSocket, IoDrop, Receiver, Sender};
use relayd_wire::geneve::{HEADER_LEN, Header};

use crate::PeerPair;
use crate::flow::{ReceiveHalf, SendHalf};
use crate::payload::STAMP_LEN;

/// How a burst leaves the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Datagrams {
    /// One by one.
    Single,
    /// As one GSO train, which is how a Linux client sends.
    Trains,
}

pub(crate) struct Sending {
    socket: SendSocket,
    header: [u8; HEADER_LEN],
    burst: Vec<u8>,
}

enum SendSocket {
    Single(UdpSocket),
    Trains { socket: BatchSocket, to: UdpPath, sender: Box<Sender>, drops: Tally<IoDrop> },
}

pub(crate) struct Receiving {
    socket: BatchSocket,
    header: [u8; HEADER_LEN],
    receiver: Receiver,
    drops: Tally<IoDrop>,
}

/// Two sockets between which a relay passes datagrams that start with `header`.
pub struct DatagramPair {
    /// Connected to `relay`.
    pub sender: UdpSocket,
    pub receiver: UdpSocket,
    pub relay: std::net::SocketAddr,
    pub header: [u8; HEADER_LEN],
}

impl From<PeerPair> for DatagramPair {
    fn from(pair: PeerPair) -> Self {
        let header = pair.data_header();
        let relay = pair.allocation.address;
        Self { sender: pair.sender.socket, receiver: pair.receiver.socket, relay, header }
    }
}

pub(crate) fn pair(pair: DatagramPair, datagrams: Datagrams) -> io::Result<(Sending, Receiving)> {
    let DatagramPair { sender: outgoing, receiver: incoming, relay, header } = pair;
    outgoing.set_nonblocking(true)?;
    incoming.set_nonblocking(true)?;
    let outgoing = match datagrams {
        Datagrams::Single => SendSocket::Single(outgoing),
        Datagrams::Trains => SendSocket::Trains {
            socket: BatchSocket::new(outgoing.into())?,
            to: relay.into(),
            sender: Box::default(),
            drops: Tally::default(),
        },
    };
    let socket = BatchSocket::new(incoming.into())?;
    let receiver = Receiver::new(Driver::Epoll, TRAIN_BYTES)?;
    Ok((
        Sending { socket: outgoing, header, burst: Vec::new() },
        Receiving { socket, header, receiver, drops: Tally::default() },
    ))
}

impl SendHalf for Sending {
    async fn send(
        &mut self,
        packets: impl Iterator<Item = ([u8; STAMP_LEN], &'static [u8])>,
    ) -> io::Result<()> {
        self.burst.clear();
        let mut segment = HEADER_LEN;
        for (head, body) in packets {
            segment = HEADER_LEN + head.len() + body.len();
            for part in [&self.header[..], &head, body] {
                self.burst.extend_from_slice(part);
            }
        }
        match &mut self.socket {
            SendSocket::Single(socket) => {
                for datagram in self.burst.chunks(segment) {
                    match socket.send(datagram) {
                        Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                        _ => {}
                    }
                }
            }
            SendSocket::Trains { socket, to, sender, drops } => {
                let sent = Volume::default();
                let mut sending = sender.begin(socket, &sent, drops);
                sending.push(to, &self.burst, segment);
                sending.finish();
                if drops.get(IoDrop::SendFailed) > 0 {
                    return Err(io::Error::other(format!(
                        "cannot send to {}; is the relay still up?",
                        to.remote
                    )));
                }
            }
        }
        // These sends never wait, so a large window would keep the receivers from running.
        tokio::task::coop::consume_budget().await;
        Ok(())
    }
}

impl ReceiveHalf for Receiving {
    async fn receive(&mut self, mut on_packet: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
        self.receiver.receive(&self.socket, &self.drops).await?;
        for datagram in self.receiver.trains().flat_map(|train| train.bytes.chunks(train.segment)) {
            // A bind that was tried twice may leave a challenge or an empty packet behind.
            if !Header::parse(datagram).is_some_and(|(header, payload)| header.control || payload.is_empty())
            {
                on_packet(datagram.strip_prefix(&self.header));
            }
        }
        Ok(())
    }
}
