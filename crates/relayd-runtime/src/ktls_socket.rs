//! A socket whose records the kernel makes and opens. What is left to do is alerts and key updates.
//!
//! Both drivers wait for it by readiness: only `recvmsg` tells a record's type, and a ring's read would fail
//! with EIO at every record that is not data.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll, ready};

use relayd_common::READ_BYTES;
use tokio::io::unix::AsyncFd;

use crate::ktls::Keys;
use crate::ktls_sys::{Direction, receive, send_control};
use crate::nonblocking::{Filled, poll_send, send_now, would_block};
use crate::tls::invalid;

/// Writes between two looks at the kernel's count of records.
pub const WRITES_PER_COUNT: u16 = 1024;
/// Records without data, such as key updates, in one turn of reading.
const CONTROL_RECORDS: usize = 32;

const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;
const CLOSE_NOTIFY: [u8; 2] = [1, 0];
const USER_CANCELED: u8 = 90;
const UNEXPECTED_MESSAGE: [u8; 2] = [2, 10];
/// A KeyUpdate that asks for none in return.
const KEY_UPDATE: [u8; 5] = [24, 0, 0, 1, 0];

pub(crate) struct KernelSocket {
    pub socket: AsyncFd<socket2::Socket>,
    state: RefCell<State>,
}

struct State {
    keys: Keys,
    /// The record type and the start of a message that a read or a record cut off.
    message: Vec<u8>,
    /// How reading ended, kept until the data before it is delivered.
    ending: Option<io::Result<()>>,
    owes_key_update: bool,
    uncounted_writes: u16,
}

/// Why `fill` stopped.
enum Stop {
    Full,
    Drained,
    Closed,
}

impl KernelSocket {
    pub fn new(socket: socket2::Socket, keys: Keys) -> io::Result<Box<Self>> {
        let state =
            State { keys, message: Vec::new(), ending: None, owes_key_update: false, uncounted_writes: 0 };
        // SAFETY: the socket owns its descriptor, and nothing replaces it while the AsyncFd lives.
        Ok(Box::new(Self { socket: unsafe { AsyncFd::register(socket) }?, state: RefCell::new(state) }))
    }

    #[inline(never)]
    pub fn poll_read<'a>(
        &self,
        scratch: &'a RefCell<Box<[u8]>>,
        at: usize,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<Filled<'a>>> {
        let mut state = self.state.borrow_mut();
        loop {
            if let Some(ending) = state.ending.take() {
                return Poll::Ready(ending.map(|()| (scratch.borrow_mut(), 0)));
            }
            let mut readiness = ready!(self.socket.poll_read_ready(cx))?;
            let mut scratch = scratch.borrow_mut();
            let mut length = 0;
            match state.fill(self.socket.as_fd(), &mut scratch[at..at + READ_BYTES], &mut length) {
                Ok(Stop::Full) => {}
                Ok(Stop::Drained) => readiness.clear_ready(),
                Ok(Stop::Closed) => state.ending = Some(Ok(())),
                Err(error) => state.ending = Some(Err(error)),
            }
            if length > 0 {
                return Poll::Ready(Ok((scratch, length)));
            }
        }
    }

    #[inline(never)]
    pub fn poll_write(&self, buffers: &[Vec<u8>], cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        poll_send(&self.socket, cx, || self.state.borrow_mut().write(self.socket.as_fd(), buffers))
    }

    pub fn poll_close_notify(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        poll_send(&self.socket, cx, || send_control(self.socket.as_fd(), ALERT, &CLOSE_NOTIFY))
    }
}

impl State {
    /// A read stops where the record type changes, so only EAGAIN shows that the socket is drained.
    fn fill(&mut self, socket: BorrowedFd<'_>, space: &mut [u8], filled: &mut usize) -> io::Result<Stop> {
        let mut control_records = 0;
        while *filled < space.len() {
            let rest = &mut space[*filled..];
            match receive(socket, rest) {
                Ok(Some((DATA, length @ 1..))) if self.message.is_empty() => *filled += length,
                Ok(Some(_)) if control_records == CONTROL_RECORDS => {
                    return Err(invalid("too many TLS records without data"));
                }
                Ok(Some((kind, length))) => {
                    control_records += 1;
                    if length > 0 && self.control(socket, kind, &rest[..length])? {
                        return Ok(Stop::Closed);
                    }
                }
                Ok(None) => return Ok(Stop::Closed),
                Err(error) if would_block(&error) => return Ok(Stop::Drained),
                Err(error) => {
                    use libc::{EBADMSG, EINVAL, EKEYEXPIRED, EMSGSIZE};
                    let bad_record =
                        matches!(error.raw_os_error(), Some(EBADMSG | EINVAL | EKEYEXPIRED | EMSGSIZE));
                    return Err(if bad_record { invalid(error) } else { error });
                }
            }
        }
        Ok(Stop::Full)
    }

    /// Handles part of a message that is not data. Returns whether the peer has closed.
    #[cold]
    fn control(&mut self, socket: BorrowedFd<'_>, kind: u8, part: &[u8]) -> io::Result<bool> {
        let mut message = std::mem::take(&mut self.message);
        if message.is_empty() {
            message.push(kind);
        }
        message.extend_from_slice(part);
        match message[..] {
            [started, ..] if started != kind => return Err(unexpected(socket)),
            [ALERT, _, 0] => return Ok(true),
            [ALERT, _, USER_CANCELED] => {}
            [ALERT, _, alert] => return Err(invalid(format!("the peer sent TLS alert {alert}"))),
            [HANDSHAKE, 24, 0, 0, 1, requested @ (0 | 1)] if self.keys.is_tls13() => {
                self.require_rekey(socket)?;
                self.keys.update(socket, Direction::Read)?;
                self.owes_key_update |= requested == 1;
            }
            [ALERT, _] => self.message = message,
            [HANDSHAKE, ref start @ ..] if KEY_UPDATE[..4].starts_with(start) => self.message = message,
            _ => return Err(unexpected(socket)),
        }
        Ok(false)
    }

    fn write(&mut self, socket: BorrowedFd<'_>, buffers: &[Vec<u8>]) -> io::Result<usize> {
        if self.uncounted_writes == WRITES_PER_COUNT {
            self.owes_key_update |= self.keys.are_spent(socket)?;
            self.uncounted_writes = 0;
        }
        if self.owes_key_update {
            self.require_rekey(socket)?;
            send_control(socket, HANDSHAKE, &KEY_UPDATE)?;
            self.keys.update(socket, Direction::Write)?;
            self.owes_key_update = false;
        }
        self.uncounted_writes += 1;
        send_now(socket, buffers, usize::MAX)
    }

    /// Where keys cannot change, sends close_notify if the socket has room, and fails with the kind `Unsupported`.
    fn require_rekey(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        if self.keys.rekeys {
            return Ok(());
        }
        let _ = send_control(socket, ALERT, &CLOSE_NOTIFY);
        Err(io::Error::new(io::ErrorKind::Unsupported, "the connection needs new TLS keys"))
    }
}

fn unexpected(socket: BorrowedFd<'_>) -> io::Error {
    let _ = send_control(socket, ALERT, &UNEXPECTED_MESSAGE);
    invalid("an unexpected TLS message")
}
