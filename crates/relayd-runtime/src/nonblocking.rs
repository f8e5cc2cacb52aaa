//! Reads and writes that go by readiness, for plain sockets and for those with kernel TLS.

use std::cell::{RefCell, RefMut};
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::task::{Context, Poll, ready};

use relayd_common::{READ_BYTES, WRITE_BUFFERS};
use tokio::io::unix::AsyncFd;

/// Bytes that were read into the shard's scratch, and how many: none at the end of the stream.
pub(crate) type Filled<'a> = (RefMut<'a, Box<[u8]>>, usize);

#[inline]
pub(crate) fn poll_read<'a>(
    socket: &AsyncFd<impl AsRawFd>,
    scratch: &'a RefCell<Box<[u8]>>,
    at: usize,
    cx: &mut Context<'_>,
) -> Poll<io::Result<Filled<'a>>> {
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
}

pub(crate) fn would_block(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::WouldBlock
}

#[inline]
pub(crate) fn receive_now(socket: RawFd, space: &mut [u8]) -> io::Result<usize> {
    // SAFETY: `space` is writable for the length given, and the caller keeps `socket` open.
    let received = unsafe { libc::recv(socket, space.as_mut_ptr().cast(), space.len(), libc::MSG_DONTWAIT) };
    usize::try_from(received).map_err(|_| io::Error::last_os_error())
}

/// Calls `send` whenever the socket is writable, until it does not block.
#[inline]
pub(crate) fn poll_send<T>(
    socket: &AsyncFd<impl AsRawFd>,
    cx: &mut Context<'_>,
    send: impl Fn() -> io::Result<T>,
) -> Poll<io::Result<T>> {
    loop {
        if let Ok(outcome) = ready!(socket.poll_write_ready(cx))?.try_io(|_| send()) {
            return Poll::Ready(outcome);
        }
    }
}

#[inline]
pub(crate) fn send_now(socket: BorrowedFd<'_>, buffers: &[Vec<u8>], limit: usize) -> io::Result<usize> {
    // Without the mark, the kernel adds to its last segment, up to 64 KiB, however full the buffer is.
    let mark = if limit < usize::MAX { libc::MSG_EOR } else { 0 };
    let flags = libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT | mark;
    let socket = socket2::SockRef::from(&socket);
    if let [only] = buffers {
        return socket.send_with_flags(&only[..only.len().min(limit)], flags);
    }
    let mut slices = [IoSlice::new(&[]); WRITE_BUFFERS];
    let mut room = limit;
    for (slice, buffer) in slices.iter_mut().zip(buffers) {
        *slice = IoSlice::new(&buffer[..buffer.len().min(room)]);
        room -= slice.len();
    }
    socket.send_vectored_with_flags(&slices[..buffers.len().min(WRITE_BUFFERS)], flags)
}
