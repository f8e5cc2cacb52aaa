use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustls::ServerConfig;
use socket2::Socket;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use crate::tls::Tls;

const READ_BYTES: usize = 4096;

/// A connection at the front door, with or without TLS, in a form that a shard can take over.
/// Reading drives the TLS handshake.
pub struct HandshakeStream {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    plaintext: Vec<u8>,
    unwritten: Vec<u8>,
}

/// A connection on its way to a shard.
pub struct Handover {
    pub(crate) socket: Socket,
    pub(crate) tls: Option<Box<Tls>>,
    /// What the client sent beyond its login.
    pub early_data: Vec<u8>,
}

impl Handover {
    /// A connection within this process: one end for a shard, and the other for the caller.
    pub fn pair() -> io::Result<(Self, UnixStream)> {
        let (theirs, ours) = UnixStream::pair()?;
        Ok((Self { socket: theirs.into_std()?.into(), tls: None, early_data: Vec::new() }, ours))
    }
}

impl HandshakeStream {
    /// `received` is what has been read from `socket` already.
    pub fn accept(socket: TcpStream, tls: Option<Arc<ServerConfig>>, received: &[u8]) -> io::Result<Self> {
        let tls = tls.map(Tls::server).transpose()?;
        let mut stream = Self { socket, tls, plaintext: Vec::new(), unwritten: Vec::new() };
        stream.digest(received)?;
        Ok(stream)
    }

    /// The plaintext that has arrived and is not yet consumed.
    pub fn buffered(&self) -> &[u8] {
        &self.plaintext
    }

    pub fn consume(&mut self, bytes: usize) {
        self.plaintext.drain(..bytes.min(self.plaintext.len()));
    }

    /// Reads once more, which may add to [`Self::buffered`]. The end of the stream is an error.
    pub async fn fill(&mut self) -> io::Result<()> {
        let open = std::future::poll_fn(|cx| self.poll_fill(cx)).await?;
        if open { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    pub async fn hand_over(mut self) -> io::Result<Handover> {
        std::future::poll_fn(|cx| self.poll_unwritten(cx)).await?;
        if let Some(tls) = &mut self.tls {
            tls.partial.shrink_to_fit();
        }
        Ok(Handover { socket: self.socket.into_std()?.into(), tls: self.tls, early_data: self.plaintext })
    }

    fn digest(&mut self, received: &[u8]) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            self.plaintext.extend_from_slice(received);
            return Ok(());
        };
        let mut input = std::mem::take(&mut tls.partial);
        input.extend_from_slice(received);
        let outcome = tls.decrypt(&mut input, |plaintext| self.plaintext.extend_from_slice(plaintext));
        self.unwritten.extend(std::mem::take(&mut tls.replies));
        let done = outcome.inspect_err(|_| drop(self.socket.try_write(&self.unwritten)))?;
        input.drain(..done);
        tls.partial = input;
        Ok(())
    }

    /// `false` at the end of the stream.
    fn poll_fill(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        ready!(self.poll_unwritten(cx))?;
        if self.tls.as_ref().is_some_and(|tls| tls.closed) {
            return Poll::Ready(Ok(false));
        }
        let mut space = [std::mem::MaybeUninit::uninit(); READ_BYTES];
        let mut received = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut received))?;
        self.digest(received.filled())?;
        Poll::Ready(Ok(!received.filled().is_empty()))
    }

    fn poll_unwritten(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let written = ready!(Pin::new(&mut self.socket).poll_write(cx, &self.unwritten))?;
            self.unwritten.drain(..written);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for HandshakeStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.plaintext.is_empty() && ready!(self.poll_fill(cx))? {}
        let length = self.plaintext.len().min(out.remaining());
        out.put_slice(&self.plaintext[..length]);
        self.consume(length);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for HandshakeStream {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        ready!(this.poll_unwritten(cx))?;
        match &mut this.tls {
            Some(tls) => tls.encrypt([bytes].into_iter(), &mut this.unwritten, 0)?,
            None => this.unwritten.extend_from_slice(bytes),
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_unwritten(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if let Some(mut tls) = this.tls.take() {
            tls.close(&mut this.unwritten)?;
        }
        ready!(this.poll_unwritten(cx))?;
        Pin::new(&mut this.socket).poll_shutdown(cx)
    }
}
