use std::io;
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use relayd_common::{Charge, PENDING_BUFFER_BYTES, Share, TlsMode};
use rustls::{ClientConfig, ServerConfig};
use socket2::{SockRef, Socket};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use crate::ktls::{KernelTls, Keys};
use crate::ktls_sys;
use crate::tls::Tls;

/// One read before a login.
const HANDSHAKE_READ_BYTES: usize = 4096;

/// A connection at the front door, with or without TLS, in a form that a shard can take over.
/// Reading drives the TLS handshake.
pub struct HandshakeStream {
    socket: TcpStream,
    tls: Option<Box<Tls>>,
    plaintext: Vec<u8>,
    unwritten: Vec<u8>,
    /// The charge for buffers beyond the allowance of a connection that has not logged in.
    charge: Option<Charge>,
    at_floor: bool,
}

/// A connection on its way to a shard.
pub struct Handover {
    pub(crate) socket: Socket,
    pub(crate) tls: Option<Box<Tls>>,
    /// In place of `tls`, if the kernel has taken over.
    pub(crate) keys: Option<Keys>,
    /// What the client sent beyond its login.
    pub early_data: Vec<u8>,
    pub(crate) at_floor: bool,
    _charge: Option<Charge>,
}

impl Handover {
    /// A connection within this process: one end for a shard, and the other for the caller.
    pub fn pair() -> io::Result<(Self, UnixStream)> {
        let (theirs, ours) = UnixStream::pair()?;
        let socket = theirs.into_std()?.into();
        Ok((
            Self { socket, tls: None, keys: None, early_data: Vec::new(), at_floor: false, _charge: None },
            ours,
        ))
    }

    pub fn tls_mode(&self) -> TlsMode {
        match (&self.tls, &self.keys) {
            (Some(_), _) => TlsMode::Rustls,
            (_, Some(_)) => TlsMode::Kernel,
            _ => TlsMode::Off,
        }
    }
}

impl HandshakeStream {
    fn new(socket: TcpStream, tls: Option<Box<Tls>>) -> Self {
        Self { socket, tls, plaintext: Vec::new(), unwritten: Vec::new(), charge: None, at_floor: false }
    }

    /// `received` is what has been read from `socket` already.
    pub fn accept(socket: TcpStream, tls: Option<Arc<ServerConfig>>, received: &[u8]) -> io::Result<Self> {
        let mut stream = Self::new(socket, tls.map(Tls::server).transpose()?);
        stream.digest(received)?;
        Ok(stream)
    }

    /// From now on large buffers draw on `memory`, and a read fails with the kind `OutOfMemory` when that is spent.
    pub fn draw_on(&mut self, memory: &Share) {
        self.charge = Some(memory.force(0));
    }

    /// Says that its socket was given to [`crate::hold_at_floor`].
    pub fn note_at_floor(&mut self) {
        self.at_floor = true;
    }

    fn allow_lingering(&self) -> io::Result<()> {
        if self.at_floor { SockRef::from(&self.socket).set_linger(None) } else { Ok(()) }
    }

    /// Charges its buffers to the budget, and `more` bytes that the caller holds for it.
    pub fn charge_buffers(&mut self, more: usize) -> io::Result<()> {
        let tls = self.tls.as_ref().map_or(0, |tls| tls.buffered());
        let bytes = more + tls + self.plaintext.capacity() + self.unwritten.capacity();
        let beyond = bytes.saturating_sub(PENDING_BUFFER_BYTES);
        // It never shrinks, so that the caller's bytes stay charged.
        match self.charge.as_mut().is_none_or(|charge| charge.try_resize(beyond.max(charge.amount()))) {
            true => Ok(()),
            false => Err(io::ErrorKind::OutOfMemory.into()),
        }
    }

    /// The client's side, with its handshake done.
    pub async fn connect(socket: TcpStream, tls: Option<Arc<ClientConfig>>, host: &str) -> io::Result<Self> {
        let mut stream = Self::new(socket, tls.map(|config| Tls::client(config, host)).transpose()?);
        stream.digest(&[])?;
        while stream.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            stream.fill().await?;
        }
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
        self.fill_up_to(HANDSHAKE_READ_BYTES).await
    }

    async fn fill_up_to(&mut self, bytes: usize) -> io::Result<()> {
        let open = std::future::poll_fn(|cx| self.poll_fill(bytes, cx)).await?;
        if open { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
    }

    pub async fn hand_over(mut self) -> io::Result<Handover> {
        std::future::poll_fn(|cx| self.poll_unwritten(cx)).await?;
        if let Some(tls) = &mut self.tls {
            tls.partial.shrink_to_fit();
        }
        self.allow_lingering()?;
        let Self { socket, tls, plaintext: early_data, charge, at_floor, .. } = self;
        Ok(Handover {
            socket: socket.into_std()?.into(),
            tls,
            keys: None,
            early_data,
            at_floor,
            _charge: charge,
        })
    }

    /// As [`Self::hand_over`], and the kernel takes over TLS if it can. `next` is what the shard will write
    /// first: its first byte may be written here and removed.
    pub async fn hand_over_to_kernel(
        mut self,
        kernel: &KernelTls,
        next: &mut Vec<u8>,
    ) -> io::Result<Handover> {
        if next.is_empty()
            || !self.tls.as_ref().and_then(|tls| tls.suite()).is_some_and(|suite| kernel.has(suite))
        {
            return self.hand_over().await;
        }
        while let Some(rest @ 1..) = self.tls.as_ref().map(|tls| tls.rest_of_record()) {
            self.fill_up_to(rest).await?;
        }
        // rustls holds back its answer to a KeyUpdate until it next writes data, so it must write last.
        self.write_all(&[next.remove(0)]).await?;
        let mut handover = self.hand_over().await?;
        // Half a handshake message, or a peer that has closed, stays with rustls.
        let socket = handover.socket.as_fd();
        let can_move =
            |tls: &mut Box<Tls>| tls.partial.is_empty() && !tls.closed && ktls_sys::attach(socket).is_ok();
        if let Some(tls) = handover.tls.take_if(can_move) {
            handover.keys = Some(kernel.take_over(socket, *tls)?);
        }
        Ok(handover)
    }

    /// What ALPN chose, once the client's hello has been read.
    pub fn application_protocol(&self) -> Option<&[u8]> {
        self.tls.as_ref()?.application_protocol()
    }

    /// `None` without TLS.
    pub fn is_tls_1_3(&self) -> Option<bool> {
        Some(self.tls.as_ref()?.suite()?.tls13().is_some())
    }

    pub fn tls_mode(&self) -> TlsMode {
        if self.tls.is_some() { TlsMode::Rustls } else { TlsMode::Off }
    }

    pub fn local_ip(&self) -> io::Result<IpAddr> {
        Ok(self.socket.local_addr()?.ip().to_canonical())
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
    fn poll_fill(&mut self, bytes: usize, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        ready!(self.poll_unwritten(cx))?;
        if self.tls.as_ref().is_some_and(|tls| tls.closed) {
            return Poll::Ready(Ok(false));
        }
        let mut space = [std::mem::MaybeUninit::uninit(); HANDSHAKE_READ_BYTES];
        let mut received = ReadBuf::uninit(&mut space[..bytes.min(HANDSHAKE_READ_BYTES)]);
        ready!(Pin::new(&mut self.socket).poll_read(cx, &mut received))?;
        self.digest(received.filled())?;
        self.charge_buffers(0)?;
        Poll::Ready(Ok(!received.filled().is_empty()))
    }

    fn poll_unwritten(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unwritten.is_empty() {
            let written = ready!(Pin::new(&mut self.socket).poll_write(cx, &self.unwritten))?;
            self.unwritten.drain(..written);
        }
        self.unwritten = Vec::new();
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for HandshakeStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.plaintext.is_empty() && ready!(self.poll_fill(HANDSHAKE_READ_BYTES, cx))? {}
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
        this.allow_lingering()?;
        Pin::new(&mut this.socket).poll_shutdown(cx)
    }
}
