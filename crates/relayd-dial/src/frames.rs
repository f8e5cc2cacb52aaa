use std::io;

use relayd_wire::derp::{HEADER_LEN, Header};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The body of a frame from the server. Tailscale's client has the same bound.
const FRAME_BYTES: usize = 1 << 20;
/// What one read asks for.
pub(crate) const READ_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: u8,
    pub body: &'a [u8],
}

/// Cuts a server's bytes into frames. It holds no stream, so its caller can write between reads.
#[derive(Debug)]
pub struct FrameReader {
    buffer: Vec<u8>,
    start: usize,
}

impl FrameReader {
    /// `early` is what has been read from the stream already.
    pub fn new(early: Vec<u8>) -> Self {
        Self { buffer: early, start: 0 }
    }

    /// The next frame. Cancel-safe. An oversized frame and the end of the stream are errors.
    pub async fn read(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame<'_>> {
        loop {
            match self.whole_frame()? {
                Some(header) => return Ok(self.take(header)),
                None => self.fill(stream).await?,
            }
        }
    }

    /// The next frame, if it needs no read.
    #[inline]
    pub fn buffered(&mut self) -> io::Result<Option<Frame<'_>>> {
        Ok(self.whole_frame()?.map(|header| self.take(header)))
    }

    /// The bytes that no frame has taken.
    pub fn into_unread(self) -> Vec<u8> {
        self.buffer[self.start..].to_vec()
    }

    #[inline]
    fn whole_frame(&self) -> io::Result<Option<Header>> {
        let unread = &self.buffer[self.start..];
        match Header::peek(unread) {
            Some(Header { body_len, .. }) if body_len > FRAME_BYTES => Err(io::Error::new(
                io::ErrorKind::InvalidData,
                format!("the server sent a frame of {body_len} bytes, and the limit is {FRAME_BYTES}"),
            )),
            header => Ok(header.filter(|header| header.frame_len() <= unread.len())),
        }
    }

    #[inline]
    fn take(&mut self, header: Header) -> Frame<'_> {
        let body = self.start + HEADER_LEN;
        self.start += header.frame_len();
        Frame { kind: header.kind, body: &self.buffer[body..self.start] }
    }

    async fn fill(&mut self, stream: &mut (impl AsyncRead + Unpin)) -> io::Result<()> {
        self.buffer.drain(..std::mem::take(&mut self.start));
        // Grow with the bytes received, not with the length that the server claims.
        if self.buffer.capacity() - self.buffer.len() < READ_BYTES / 2 {
            self.buffer.reserve_exact(READ_BYTES);
        }
        match stream.read_buf(&mut self.buffer).await {
            Ok(1..) => Ok(()),
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
            _ => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the server closed the connection")),
        }
    }
}

pub(crate) async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Poll, Waker};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use relayd_wire::derp::put_frame;

    use super::*;

    /// Polls once, and cancels what is not ready.
    fn at_once<T>(future: impl Future<Output = T>) -> Option<T> {
        match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => Some(output),
            Poll::Pending => None,
        }
    }

    #[test]
    fn a_header_alone_is_enough_to_refuse() {
        let error = FrameReader::new(vec![5, 0, 0x10, 0, 1]).buffered().unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 48, ..Default::default() })]

            #[test]
            fn cancelled_reads_lose_nothing(
                lengths in prop::collection::vec(prop_oneof![0..9usize, 0..70_000usize], 0..5),
                piece in prop_oneof![3..9usize, 1..90_000usize],
            ) {
                let sent: Vec<_> = (0u8..).zip(lengths).map(|(kind, length)| (kind, vec![kind; length])).collect();
                let mut bytes = Vec::new();
                sent.iter().for_each(|(kind, body)| put_frame(&mut bytes, *kind, [body]));
                let (mut server, mut client) = tokio::io::duplex(piece);
                let mut reader = FrameReader::new(Vec::new());
    let mut received = Vec::new();
                for piece in bytes.chunks(piece) {
                    at_once(server.write_all(piece)).unwrap().unwrap();
                    while let Some(frame) = at_once(reader.read(&mut client)).transpose().unwrap() {
                        received.push((frame.kind, frame.body.to_vec()));
                    }
                }
                prop_assert!(received == sent);
            }
        }
}
