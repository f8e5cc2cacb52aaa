//! The seam between the two drivers: one stream socket on a shard.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll};

use tokio::io::unix::AsyncFd;

use crate::Driver;
use crate::ktls_socket::KernelSocket;
use crate::nonblocking::{Filled, poll_read, poll_send, send_now};
#[cfg(uring)]
use crate::ring_socket::RingSocket;

pub(crate) enum Socket {
    #[cfg(uring)]
    Uring(RingSocket),
    Epoll(AsyncFd<socket2::Socket>),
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
            // SAFETY: the socket owns its descriptor, and nothing replaces it while the AsyncFd lives.
            Driver::Epoll => Self::Epoll(unsafe { AsyncFd::register(socket) }?),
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
            Self::Uring(ring) => poll_read(&ring.readable, scratch, at, cx),
            Self::Epoll(socket) => poll_read(socket, scratch, at, cx),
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
            Self::Epoll(socket) => {
                poll_fn(|cx| poll_send(socket, cx, |fd| send_now(fd, buffers, limit))).await
            }
        }
    }

    pub fn shutdown(&self, how: Shutdown) {
        // It fails only if the peer is gone already.
        let _ = match self {
            #[cfg(uring)]
            Self::Uring(ring) => ring.socket.shutdown(how),
            Self::Epoll(socket) => socket.get_ref().shutdown(how),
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
            Self::Epoll(socket) => socket.as_fd(),
            Self::Kernel(kernel) => kernel.socket.as_fd(),
        }
    }
}
