//! The seam between the two drivers: one stream socket on a shard.

use std::cell::{RefCell, RefMut};
use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::task::{Poll, ready};

use relayd_common::limits::shard::{IDLE_READ_BYTES, READ_BYTES, WRITE_BUFFERS};
use tokio::io::unix::AsyncFd;

use crate::Driver;

pub(crate) enum Socket {
    Uring(tokio_uring::net::TcpStream),
    Epoll(AsyncFd<socket2::Socket>),
}

impl Socket {
    pub fn new(socket: socket2::Socket, driver: Driver) -> io::Result<Self> {
        Ok(match driver {
            Driver::Uring => {
                // On a non-blocking socket older kernels fail an operation instead of waiting.
                socket.set_nonblocking(false)?;
                Self::Uring(tokio_uring::net::TcpStream::from_std(socket.into()))
            }
            // SAFETY: the socket owns its descriptor, and nothing replaces it while the AsyncFd lives.
            Driver::Epoll => Self::Epoll(unsafe { AsyncFd::register(socket) }?),
        })
    }

    /// Waits for bytes and puts up to [`READ_BYTES`] of them in the shard's `scratch`, from `at` on.
    /// Returns how many: none at the end of the stream.
    ///
    /// `lent` is the small buffer that the ring keeps while it waits. Whatever does not fit there is fetched
    /// at once, so no connection ever holds a large one.
    #[inline]
    pub async fn read<'a>(
        &self,
        lent: &mut Vec<u8>,
        scratch: &'a RefCell<Box<[u8]>>,
        at: usize,
    ) -> io::Result<(RefMut<'a, Box<[u8]>>, usize)> {
        match self {
            Self::Uring(socket) => {
                lent.clear();
                lent.reserve_exact(IDLE_READ_BYTES);
                let (outcome, buffer) = socket.read(std::mem::take(lent)).await;
                *lent = buffer;
                let (mut length, mut scratch) = (outcome?, scratch.borrow_mut());
                let space = &mut scratch[at..at + READ_BYTES];
                space[..length].copy_from_slice(lent);
                if length == lent.capacity() {
                    // A failure leaves the socket closed, which the next read sees.
                    length += receive_now(socket.as_raw_fd(), &mut space[length..]).unwrap_or(0);
                }
                Ok((scratch, length))
            }
            Self::Epoll(socket) => {
                std::future::poll_fn(|cx| {
                    loop {
                        let mut readiness = ready!(socket.poll_read_ready(cx))?;
                        let mut scratch = scratch.borrow_mut();
                        let outcome = receive_now(socket.as_raw_fd(), &mut scratch[at..at + READ_BYTES]);
                        // A short read emptied the socket: no need to ask again only to hear that.
                        if !matches!(outcome, Ok(READ_BYTES)) {
                            readiness.clear_ready();
                        }
                        if !outcome.as_ref().is_err_and(would_block) {
                            return Poll::Ready(outcome.map(|length| (scratch, length)));
                        }
                    }
                })
                .await
            }
        }
    }

    /// Writes some of `buffers`, and returns how many bytes.
    #[inline]
    pub async fn write(&self, buffers: &mut Vec<Vec<u8>>) -> io::Result<usize> {
        match self {
            Self::Uring(socket) if buffers.len() == 1 => {
                let (outcome, buffer) = socket.write(buffers.swap_remove(0)).submit().await;
                buffers.push(buffer);
                outcome
            }
            Self::Uring(socket) => {
                let (outcome, returned) = socket.writev(std::mem::take(buffers)).await;
                *buffers = returned;
                outcome
            }
            Self::Epoll(socket) => {
                std::future::poll_fn(|cx| {
                    loop {
                        let mut readiness = ready!(socket.poll_write_ready(cx))?;
                        if let Ok(outcome) = readiness.try_io(|socket| send_now(socket.get_ref(), buffers)) {
                            return Poll::Ready(outcome);
                        }
                    }
                })
                .await
            }
        }
    }

    pub fn shutdown(&self, how: Shutdown) {
        // It fails only if the peer is gone already.
        let _ = match self {
            Self::Uring(socket) => socket.shutdown(how),
            Self::Epoll(socket) => socket.get_ref().shutdown(how),
        };
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // The ring does not cancel a dropped operation, which would keep the socket open.
        self.shutdown(Shutdown::Both);
    }
}

fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

#[inline]
fn receive_now(socket: RawFd, space: &mut [u8]) -> io::Result<usize> {
    // SAFETY: `space` is writable for the length given, and the caller keeps `socket` open.
    let received = unsafe { libc::recv(socket, space.as_mut_ptr().cast(), space.len(), libc::MSG_DONTWAIT) };
    usize::try_from(received).map_err(|_| io::Error::last_os_error())
}

#[inline]
fn send_now(socket: &socket2::Socket, buffers: &[Vec<u8>]) -> io::Result<usize> {
    if let [only] = buffers {
        return socket.send_with_flags(only, libc::MSG_NOSIGNAL);
    }
    let mut slices = [IoSlice::new(&[]); WRITE_BUFFERS];
    let count = slices.iter_mut().zip(buffers).map(|(slice, buffer)| *slice = IoSlice::new(buffer)).count();
    socket.send_vectored_with_flags(&slices[..count], libc::MSG_NOSIGNAL)
}
