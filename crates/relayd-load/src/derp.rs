//! A pair of DERP clients.

use std::io::{self, Write};

use relayd_dial::{Dialer, FrameReader, Transport};
use relayd_wire::derp::{kind, put_frame};
use relayd_wire::key::{NodeKey, SecretKey};
use tokio::io::AsyncWriteExt;

use crate::Error;
use crate::flow::{ReceiveHalf, SendHalf};
use crate::payload::STAMP_LEN;

pub(crate) struct Sending {
    stream: Transport,
    pub to: NodeKey,
    frames: Vec<u8>,
}

pub(crate) struct Receiving {
    stream: Transport,
    pub from: NodeKey,
    frames: FrameReader,
}

/// A client that has logged in.
pub(crate) struct Client {
    key: NodeKey,
    stream: Transport,
    early: Vec<u8>,
}

impl Client {
    pub async fn dial(dialer: &Dialer) -> Result<Self, Error> {
        let secret = SecretKey::generate();
        let (stream, welcome) = dialer.dial(&secret).await?;
        Ok(Self { key: secret.node_key(), stream, early: welcome.early })
    }
}

pub(crate) fn pair((mut from, to): (Client, Client)) -> (Sending, Receiving) {
    if let Transport::Right(tls) = &mut from.stream {
        // Each burst is flushed before the next, which bounds the buffer.
        tls.get_mut().1.set_buffer_limit(None);
    }
    (
        Sending { stream: from.stream, to: to.key, frames: Vec::new() },
        Receiving { stream: to.stream, from: from.key, frames: FrameReader::new(to.early) },
    )
}

impl SendHalf for Sending {
    async fn send(
        &mut self,
        packets: impl Iterator<Item = ([u8; STAMP_LEN], &'static [u8])>,
    ) -> io::Result<()> {
        self.frames.clear();
        for (head, body) in packets {
            put_frame(&mut self.frames, kind::SEND_PACKET, [self.to.as_bytes(), &head, body]);
            // A stock client makes a record for each packet, and the relay must pay for that.
            if let Transport::Right(tls) = &mut self.stream {
                tls.get_mut().1.writer().write_all(&self.frames)?;
                self.frames.clear();
            }
        }
        self.stream.write_all(&self.frames).await?;
        self.stream.flush().await
    }
}

impl ReceiveHalf for Receiving {
    async fn receive(&mut self, mut on_packet: impl FnMut(Option<&[u8]>)) -> io::Result<()> {
        let mut next = Some(self.frames.read(&mut self.stream).await?);
        while let Some(frame) = next {
            if frame.kind == kind::RECV_PACKET {
                on_packet(frame.body.strip_prefix(self.from.as_bytes()));
            }
            next = self.frames.buffered()?;
        }
        Ok(())
    }
}
