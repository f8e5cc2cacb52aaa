//! A stream socket under io_uring.
//!
//! The ring joins many connections' small writes into one system call, and waits for full sockets. For a large
//! write, or only a few, it would just add a round trip. Reads go by readiness on both drivers: a ring's read
//! must be armed anew each time, and holds a buffer while it waits.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};

use relayd_common::limits::shard::{RING_WRITE_BYTES, RING_WRITERS};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_uring::buf::BoundedBuf;

use crate::Driver;
use crate::nonblocking::{send_now, would_block};

pub(crate) struct RingSocket {
    /// First, so that it is dropped while the descriptor is open.
    pub readable: AsyncFd<RawFd>,
    pub socket: tokio_uring::net::TcpStream,
}

impl RingSocket {
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        // On a non-blocking socket older kernels fail an operation instead of waiting.
        socket.set_nonblocking(false)?;
        let socket = tokio_uring::net::TcpStream::from_std(socket.into());
        // SAFETY: the socket owns the descriptor, and outlives the AsyncFd beside it.
        let readable = unsafe { AsyncFd::register_with_interest(socket.as_raw_fd(), Interest::READABLE) }?;
        Ok(Self { readable, socket })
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
        Driver::note_deferred();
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

impl AsFd for RingSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the socket owns the descriptor for as long as it is borrowed.
        unsafe { BorrowedFd::borrow_raw(self.socket.as_raw_fd()) }
    }
}
