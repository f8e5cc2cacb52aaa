use std::cell::{RefCell, RefMut};
use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd};
use std::task::Poll;
use std::time::Duration;

use relayd_common::{Pool, READ_BYTES, Reserve, Share, TcpInfo};

use crate::ktls_socket::KernelSocket;
use crate::nonblocking::{Filled, receive_now, would_block};
use crate::socket::Socket;
use crate::tcp_buffers::TcpBuffers;
use crate::tcp_info::tcp_info;
use crate::tls::{TLS_PARTIAL_BYTES, Tls};
use crate::{Driver, Handover};

/// What the streams of one shard share. Every read lands in the same scratch, which stays in the CPU's cache.
pub struct Buffers {
    driver: Driver,
    scratch: RefCell<Box<[u8]>>,
    ciphertext: RefCell<Pool>,
}

impl Buffers {
    pub fn new(driver: Driver, pool_bytes: usize) -> Self {
        let scratch = vec![0; TLS_PARTIAL_BYTES + READ_BYTES].into_boxed_slice();
        Self {
            driver,
            scratch: RefCell::new(scratch),
            ciphertext: RefCell::new(Pool::new(Reserve::new(pool_bytes / 2))),
        }
    }

    /// Frees what is only kept for reuse.
    pub fn release(&self) {
        self.ciphertext.borrow_mut().release();
    }
}

/// Why reading ended.
#[derive(Debug)]
pub enum ReadError {
    Closed,
    Tls(io::Error),
    /// Kernel TLS needs new keys and cannot take them.
    Rekey,
    Socket(io::Error),
}

impl From<io::Error> for ReadError {
    #[cold]
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::InvalidData => Self::Tls(error),
            io::ErrorKind::Unsupported => Self::Rekey,
            _ => Self::Socket(error),
        }
    }
}

/// A connection on a shard, plain or TLS, on either driver. One task may read and write at once.
pub struct Stream {
    socket: Socket,
    tls: Option<RefCell<Box<Tls>>>,
    /// `None` where the kernel's buffers are left to the kernel.
    tcp_buffers: Option<RefCell<Box<TcpBuffers>>>,
    /// Set once the connection lives on in another shard's stream.
    has_moved: bool,
}

/// A stream between two shards.
pub struct Moving {
    socket: socket2::Socket,
    tls: Option<RefCell<Box<Tls>>>,
    tcp_buffers: Option<RefCell<Box<TcpBuffers>>>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Some(buffers) = &self.tcp_buffers {
            buffers.borrow().release(self.socket.as_fd());
        }
        if !self.has_moved {
            // The ring does not cancel a dropped operation, which would keep the socket open.
            self.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Stream {
    /// Call it on the shard's thread. `tcp_memory` pays for the buffers of a connection that was held at the floor.
    pub fn adopt(handover: Handover, buffers: &Buffers, tcp_memory: Option<&Share>) -> io::Result<Self> {
        let socket = match handover.keys {
            Some(keys) => Socket::Kernel(KernelSocket::new(handover.socket, keys)?),
            None => Socket::new(handover.socket, buffers.driver)?,
        };
        let tcp_buffers = tcp_memory.filter(|_| handover.at_floor).map(TcpBuffers::new).map(RefCell::new);
        Ok(Self { socket, tls: handover.tls.map(RefCell::new), tcp_buffers, has_moved: false })
    }

    /// A second descriptor, for [`Self::depart`]. A connection with kernel TLS stays where it is.
    pub fn prepare_move(&self) -> Option<socket2::Socket> {
        let may_move = !matches!(self.socket, Socket::Kernel(_));
        may_move.then(|| socket2::SockRef::from(&self.socket).try_clone().ok())?
    }

    /// No write may be under way.
    pub fn depart(mut self, socket: socket2::Socket) -> Moving {
        self.has_moved = true;
        Moving { socket, tls: self.tls.take(), tcp_buffers: self.tcp_buffers.take() }
    }

    /// Call it on the new shard's thread.
    pub fn arrive(Moving { socket, tls, tcp_buffers }: Moving, buffers: &Buffers) -> io::Result<Self> {
        Ok(Self { socket: Socket::new(socket, buffers.driver)?, tls, tcp_buffers, has_moved: false })
    }

    /// The heap that a half-read record and unwritten replies take.
    #[inline]
    pub fn buffered(&self) -> usize {
        self.tls.as_ref().map_or(0, |tls| tls.borrow().buffered())
    }

    /// Sets what the kernel may hold that it has not yet sent. A socket that is not TCP ignores it.
    pub fn limit_unsent(&self, bytes: usize) {
        let _ = socket2::SockRef::from(&self.socket).set_tcp_notsent_lowat(bytes as u32);
    }

    pub fn tcp_info(&self) -> Option<TcpInfo> {
        tcp_info(self.socket.as_fd())
    }

    /// Call it about once a second. Says whether the connection should go: it has accepted nothing for `stalled`,
    /// and holds kernel memory that others need.
    pub fn sweep(&self, stalled: Duration) -> bool {
        self.tcp_buffers
            .as_ref()
            .is_some_and(|buffers| buffers.borrow_mut().sweep(self.socket.as_fd(), stalled))
    }

    #[inline]
    fn note_moved(&self, bytes: usize) {
        if let Some(buffers) = &self.tcp_buffers {
            buffers.borrow_mut().note_moved(bytes, self.socket.as_fd());
        }
    }

    pub fn reader(&self) -> Reader<'_> {
        Reader { stream: self, filled_scratch: false }
    }

    /// Turns a batch of plaintext into what [`Self::write`] takes. Used plaintext goes to `pool`.
    #[inline]
    pub fn seal(&self, batch: &mut Vec<Vec<u8>>, pool: &mut Pool, buffers: &Buffers) -> io::Result<()> {
        let Some(tls) = &self.tls else { return Ok(()) };
        let room = batch.iter().map(|plaintext| Tls::encrypted_len(plaintext.len())).sum();
        let mut records = buffers.ciphertext.borrow_mut().take_dirty(room);
        tls.borrow_mut().encrypt(batch.iter().map(Vec::as_slice), &mut records, 0)?;
        for plaintext in batch.drain(..) {
            pool.give(plaintext);
        }
        batch.push(records);
        Ok(())
    }

    /// Writes some of a sealed batch, and returns how many bytes. Pass that to [`Self::advance`].
    /// `others` is how many more streams on this shard are about to write.
    /// The error kind `Unsupported` means what [`ReadError::Rekey`] does.
    #[inline]
    pub fn write(&self, batch: &mut Vec<Vec<u8>>, others: usize) -> impl Future<Output = io::Result<usize>> {
        let limit = self.tcp_buffers.as_ref().map_or(usize::MAX, |buffers| buffers.borrow().write_limit());
        self.socket.write(batch, others, limit)
    }

    /// Takes `written` bytes off the front of a sealed batch.
    #[inline]
    pub fn advance(&self, batch: &mut Vec<Vec<u8>>, mut written: usize, pool: &mut Pool, buffers: &Buffers) {
        self.note_moved(written);
        let mut ciphertext = buffers.ciphertext.borrow_mut();
        let pool = if self.tls.is_some() { &mut ciphertext } else { pool };
        let whole = batch
            .iter()
            .take_while(|buffer| written.checked_sub(buffer.len()).map(|rest| written = rest).is_some())
            .count();
        for buffer in batch.drain(..whole) {
            pool.give(buffer);
        }
        if let Some(first) = batch.first_mut() {
            first.drain(..written);
        }
    }

    /// Ends the writing half in good order.
    pub async fn finish(&self) -> io::Result<()> {
        if let Socket::Kernel(socket) = &self.socket {
            // No FIN: it could overtake a record that the kernel has sealed and not yet passed to TCP.
            return poll_fn(|cx| socket.poll_close_notify(cx)).await;
        }
        if let Some(tls) = &self.tls {
            let mut farewell = Vec::new();
            tls.borrow_mut().close(&mut farewell)?;
            self.write(&mut vec![farewell], 0).await?;
        }
        self.socket.shutdown(Shutdown::Write);
        Ok(())
    }
}

/// The reading half of a [`Stream`].
pub struct Reader<'a> {
    stream: &'a Stream,
    filled_scratch: bool,
}

impl<'a> Reader<'a> {
    /// Whether the last read left bytes in the socket.
    #[inline]
    pub fn is_behind(&self) -> bool {
        self.filled_scratch
    }

    /// Waits for the next bytes. They are in the shard's scratch: deliver them before the next `await`.
    #[inline]
    pub async fn read(&mut self, buffers: &'a Buffers) -> Result<Received<'a>, ReadError> {
        if self.stream.tls.as_ref().is_some_and(|tls| tls.borrow().closed) {
            return Err(ReadError::Closed);
        }
        if self.filled_scratch || buffers.driver.is_ring_due() {
            buffers.driver.end_turn().await;
        }
        let read = poll_fn(|cx| {
            self.stream.socket.watch_reads(true, cx)?;
            self.stream.socket.poll_read(&buffers.scratch, TLS_PARTIAL_BYTES, cx)
        });
        self.received(read.await?, buffers)
    }

    /// Whether [`Self::gather`] may be used, which it may not with kernel TLS.
    #[inline]
    pub fn may_gather(&self) -> bool {
        !self.filled_scratch && !matches!(self.stream.socket, Socket::Kernel(_))
    }

    /// Takes what has come by the end of `wait`, if anything. From now until the next [`Self::read`], bytes that arrive
    /// wake nobody. `SO_RCVLOWAT` would do that too, but makes the kernel acknowledge every other segment.
    pub async fn gather(
        &mut self,
        buffers: &'a Buffers,
        wait: impl Future<Output = ()>,
    ) -> Result<Option<Received<'a>>, ReadError> {
        if self.stream.tls.as_ref().is_some_and(|tls| tls.borrow().closed) {
            return Err(ReadError::Closed);
        }
        poll_fn(|cx| Poll::Ready(self.stream.socket.watch_reads(false, cx))).await?;
        wait.await;
        let mut scratch = buffers.scratch.borrow_mut();
        match receive_now(self.stream.socket.as_fd().as_raw_fd(), &mut scratch[TLS_PARTIAL_BYTES..]) {
            Err(error) if would_block(&error) => Ok(None),
            length => self.received((scratch, length?), buffers).map(Some),
        }
    }

    #[inline]
    fn received(
        &mut self,
        (scratch, length): Filled<'a>,
        buffers: &'a Buffers,
    ) -> Result<Received<'a>, ReadError> {
        self.filled_scratch = length == READ_BYTES;
        self.stream.note_moved(length);
        match length {
            0 => Err(ReadError::Closed),
            _ => Ok(Received { stream: self.stream, buffers, scratch, length }),
        }
    }
}

/// The bytes of one read.
pub struct Received<'a> {
    stream: &'a Stream,
    buffers: &'a Buffers,
    scratch: RefMut<'a, Box<[u8]>>,
    length: usize,
}

impl Received<'_> {
    /// Hands over the plaintext, in one or more pieces.
    #[inline]
    pub fn deliver(mut self, mut on_plaintext: impl FnMut(&[u8])) -> Result<(), ReadError> {
        let end = TLS_PARTIAL_BYTES + self.length;
        let Some(tls) = &self.stream.tls else {
            on_plaintext(&self.scratch[TLS_PARTIAL_BYTES..end]);
            return Ok(());
        };
        let (mut tls, mut pool) = (tls.borrow_mut(), self.buffers.ciphertext.borrow_mut());
        // The scratch has room in front for the start of a record that the last read cut off.
        let partial = std::mem::take(&mut tls.partial);
        let input = &mut self.scratch[TLS_PARTIAL_BYTES - partial.len()..end];
        input[..partial.len()].copy_from_slice(&partial);
        pool.give(partial);

        let done = tls.decrypt(input, on_plaintext).map_err(ReadError::Tls)?;
        pool.grow(&mut tls.partial, input.len() - done);
        tls.partial.extend_from_slice(&input[done..]);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::rc::Rc;

    use super::*;

    fn pair(buffers: &Buffers) -> (Stream, UnixStream) {
        let (handover, far_end) = Handover::pair().unwrap();
        (Stream::adopt(handover, buffers, None).unwrap(), far_end.into_std().unwrap())
    }

    #[test]
    fn a_small_write_leaves_a_shard_whose_readers_never_rest() {
        const READERS: u32 = 200;
        const WARM: u32 = 10 * READERS;
        let driver = Driver::Uring;
        let check = async {
            let (buffers, reads) = (Rc::new(Buffers::new(driver, 0)), Rc::new(Cell::new(0)));
            let warm = Rc::new(tokio::sync::Notify::new());
            for _ in 0..READERS {
                let (buffers, reads, warm) = (buffers.clone(), reads.clone(), warm.clone());
                tokio::task::spawn_local(async move {
                    let (stream, mut far_end) = pair(&buffers);
                    let mut reader = stream.reader();
                    while reads.get() < 10 * WARM {
                        far_end.write_all(&[0; 4000]).unwrap();
                        drop(reader.read(&buffers).await.unwrap());
                        if reads.replace(reads.get() + 1) == WARM {
                            warm.notify_one();
                        }
                    }
                });
            }
            warm.notified().await;
            let ((stream, _far_end), before) = (pair(&buffers), reads.get());
            assert_eq!(stream.write(&mut vec![vec![0; 64]], usize::MAX).await.unwrap(), 64);
            let waited = reads.get() - before;
            assert!(waited < 5 * READERS, "the write waited for {waited} reads");
        };
        driver.run(check).unwrap();
    }
}
