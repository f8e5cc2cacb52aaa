//! The seam between the two drivers: one stream socket on a shard.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::task::{Context, Poll};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
#[cfg(uring)]
use tokio_uring::buf::BoundedBuf;

use crate::Driver;
use crate::ktls_socket::KernelSocket;
#[cfg(uring)]
use crate::nonblocking::would_block;
use crate::nonblocking::{Filled, poll_read, poll_send, send_now};

/// The largest write that goes by the ring while its socket has room: one full-size packet.
#[cfg(uring)]
const RING_WRITE_BYTES: usize = 1600;
/// Other connections that must be about to write, for a write to go by the ring.
pub const RING_WRITERS: usize = 32;

pub(crate) enum Socket {
    #[cfg(uring)]
    Uring(RingSocket),
    /// The watch comes first, so that it is dropped while the descriptor is open.
    Epoll(Watch, socket2::Socket),
    /// With kernel TLS, on either driver.
    Kernel(Box<KernelSocket>),
}

impl Socket {
    pub fn new(socket: socket2::Socket, driver: Driver) -> io::Result<Self> {
        Ok(match driver {
            #[cfg(uring)]
            Driver::Uring => Self::Uring(RingSocket::new(socket)?),
            #[cfg(not(uring))]
            Driver::Uring => return Err(crate::driver::no_uring()),
            Driver::Epoll => Self::Epoll(Watch::new(socket.as_raw_fd(), true)?, socket),
        })
    }

    /// Puts up to `READ_BYTES` in `scratch`, from `at` on.
    #[inline]
    pub fn poll_read<'a>(
        &self,
        scratch: &'a RefCell<Box<[u8]>>,
        at: usize,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Filled<'a>>> {
        match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.watch.poll(|fd| poll_read(fd, scratch, at, cx)),
            Self::Epoll(watch, _) => watch.poll(|fd| poll_read(fd, scratch, at, cx)),
            Self::Kernel(socket) => socket.poll_read(scratch, at, cx),
        }
    }

    /// Writes some of `buffers`, at most `limit` bytes, and returns how many.
    #[inline]
    #[cfg_attr(not(uring), allow(unused_variables))]
    pub async fn write(&self, buffers: &mut Vec<Vec<u8>>, others: usize, limit: usize) -> io::Result<usize> {
        match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.write(buffers, others, limit).await,
            Self::Kernel(socket) => poll_fn(|cx| socket.poll_write(buffers, cx)).await,
            Self::Epoll(watch, socket) => {
                poll_fn(|cx| watch.poll(|fd| poll_send(fd, cx, || send_now(socket.as_fd(), buffers, limit))))
                    .await
            }
        }
    }

    /// Whether arriving bytes wake the thread. With kernel TLS they always do.
    #[inline]
    pub fn watch_reads(&self, wanted: bool, cx: &Context<'_>) -> io::Result<()> {
        match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.watch.set_reads(wanted, cx),
            Self::Epoll(watch, _) => watch.set_reads(wanted, cx),
            Self::Kernel(_) => Ok(()),
        }
    }

    pub fn shutdown(&self, how: Shutdown) {
        // It fails only if the peer is gone already.
        let _ = match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.socket.shutdown(how),
            Self::Epoll(_, socket) => socket.shutdown(how),
            Self::Kernel(kernel) => kernel.socket.get_ref().shutdown(how),
        };
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.as_fd(),
            Self::Epoll(_, socket) => socket.as_fd(),
            Self::Kernel(kernel) => kernel.socket.as_fd(),
        }
    }
}

/// A socket's place in the shard's epoll. It must not outlive the socket.
pub(crate) struct Watch {
    /// Empty only after the kernel has refused a change.
    registered: RefCell<Option<AsyncFd<RawFd>>>,
    socket: RawFd,
    /// Whether it tells of room to write. The ring does that by itself.
    has_writes: bool,
    has_reads: Cell<bool>,
}

impl Watch {
    fn new(socket: RawFd, has_writes: bool) -> io::Result<Self> {
        let watch = Self { registered: RefCell::new(None), socket, has_writes, has_reads: Cell::new(true) };
        watch.register().map(|()| watch)
    }

    /// tokio cannot change an interest, so this starts anew.
    #[cold]
    fn register(&self) -> io::Result<()> {
        let interest = match (self.has_reads.get(), self.has_writes) {
            (true, true) => Interest::READABLE | Interest::WRITABLE,
            (true, false) => Interest::READABLE,
            (false, true) => Interest::WRITABLE,
            (false, false) => Interest::ERROR,
        };
        drop(self.registered.take());
        // SAFETY: the socket outlives this watch, and nothing replaces its descriptor.
        self.registered.replace(Some(unsafe { AsyncFd::register_with_interest(self.socket, interest) }?));
        Ok(())
    }

    #[inline]
    fn set_reads(&self, wanted: bool, cx: &Context<'_>) -> io::Result<()> {
        if self.has_reads.replace(wanted) == wanted {
            return Ok(());
        }
        // A write of the same task may be waiting on the old registration.
        cx.waker().wake_by_ref();
        self.register()
    }

    #[inline]
    fn poll<T>(&self, poll: impl FnOnce(&AsyncFd<RawFd>) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        self.registered
            .borrow()
            .as_ref()
            .map_or_else(|| Poll::Ready(Err(io::ErrorKind::OutOfMemory.into())), poll)
    }
}

// A stream socket under io_uring.
//
// The ring joins many connections' small writes into one system call, and waits for full sockets. For a large
// write, or only a few, it would just add a round trip. Reads go by readiness on both drivers: a ring's read
// must be armed anew each time, and holds a buffer while it waits.

#[cfg(uring)]
pub(crate) struct RingSocket {
    /// First, so that it is dropped while the descriptor is open.
    pub watch: Watch,
    pub socket: tokio_uring::net::TcpStream,
}

#[cfg(uring)]
impl RingSocket {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        // On a non-blocking socket older kernels fail an operation instead of waiting.
        socket.set_nonblocking(false)?;
        let socket = tokio_uring::net::TcpStream::from_std(socket.into());
        Ok(Self { watch: Watch::new(socket.as_raw_fd(), false)?, socket })
    }

    #[inline]
    pub async fn write(&self, buffers: &mut Vec<Vec<u8>>, others: usize, limit: usize) -> io::Result<usize> {
        let socket = &self.socket;
        let is_limited = limit < usize::MAX;
        if others < RING_WRITERS
            || is_limited
            || buffers.iter().map(Vec::len).sum::<usize>() > RING_WRITE_BYTES
        {
            match send_now(self.as_fd(), buffers, limit) {
                Err(error) if would_block(&error) => {}
                outcome => return outcome,
            }
        }
        if let Some(first) = buffers.first_mut().filter(|_| is_limited) {
            let length = first.len().min(limit);
            let (outcome, slice) = socket.write(std::mem::take(first).slice(..length)).submit().await;
            *first = slice.into_inner();
            outcome
        } else if buffers.len() == 1 {
            let (outcome, buffer) = socket.write(buffers.swap_remove(0)).submit().await;
            buffers.push(buffer);
            outcome
        } else {
            let (outcome, returned) = socket.writev(std::mem::take(buffers)).await;
            *buffers = returned;
            outcome
        }
    }
}

#[cfg(uring)]
impl AsFd for RingSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the socket owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.socket.as_raw_fd()) }
    }
}
