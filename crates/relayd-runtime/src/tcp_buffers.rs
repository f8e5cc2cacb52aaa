//! Keeps the kernel's TCP buffers within a share of the budget, where a cgroup counts them.
//!
//! Every connection starts at a small floor. A busy one may take a fraction of what is still free, as a port of a
//! switch does of its shared buffer, so the share never runs out and the heaviest is the first to shrink. While
//! that fraction is large the kernel's autotuning decides, and a long path is as fast as without a budget.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use libc::{SO_BUF_LOCK, SO_RCVBUF, SO_RCVBUFFORCE, SO_SNDBUF, SO_SNDBUFFORCE, SOL_SOCKET, c_int};
use relayd_common::{Charge, Share, TCP_FLOOR_BYTES};
use socket2::SockRef;

use crate::host::check;

/// One connection's buffers may take what is free of their share divided by this.
const TCP_FRACTION: usize = 8;
/// What a busy connection keeps in each direction, once it has it, however many newcomers want the share.
const TCP_KEPT_BYTES: usize = 128 << 10;
/// A connection that may take this much is left to the kernel's autotuning.
const TCP_AUTOTUNE_BYTES: usize = 4 << 20;
/// The buffers with which autotuning starts, as Linux's own.
const TCP_INITIAL_BYTES: usize = 128 << 10;
/// How long a client may accept no bytes while it holds part of a share that is nearly spent.
const TCP_STALL: Duration = Duration::from_secs(2);

/// `SOCK_SNDBUF_LOCK | SOCK_RCVBUF_LOCK`.
const BOTH_LOCKED: usize = 3;

/// Makes a listener's connections start at the floor. Fails before Linux 5.14, and then changes nothing.
pub fn start_at_floor(listener: &impl AsFd) -> io::Result<()> {
    let socket = listener.as_fd();
    unlock(socket)?;
    set_sizes(socket, TCP_FLOOR_BYTES)?;
    // A locked size would also fix the window scale that the handshake offers, for the connection's life.
    unlock(socket)
}

/// Locks an accepted connection at the floor. Until [`crate::HandshakeStream`] ends it in good order, closing it
/// resets it: the kernel would otherwise keep what a stranger has not read for minutes.
pub fn hold_at_floor(socket: &impl AsFd) -> io::Result<()> {
    set_sizes(socket.as_fd(), TCP_FLOOR_BYTES)?;
    SockRef::from(socket).set_linger(Some(Duration::ZERO))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Size {
    /// In each direction.
    Fixed(usize),
    Autotuned,
    /// At what autotuning reached, which may be more than a process without privilege could set.
    Frozen,
}

const FLOOR: Size = Size::Fixed(TCP_FLOOR_BYTES);

/// One connection's buffers, and its charge for what is above the floor.
pub(crate) struct TcpBuffers {
    size: Size,
    charge: Charge,
    /// Bytes read or written since the last review.
    moved: usize,
    /// Whether a review was due since the last sweep.
    was_busy: bool,
}

impl TcpBuffers {
    pub fn new(share: &Share) -> Box<Self> {
        Box::new(Self { size: FLOOR, charge: share.force(0), moved: 0, was_busy: false })
    }

    /// The most that one write may take, since the kernel checks the buffer only between writes.
    #[inline]
    pub fn write_limit(&self) -> usize {
        match self.size {
            Size::Fixed(bytes) => bytes / 2,
            Size::Autotuned | Size::Frozen => usize::MAX,
        }
    }

    /// Buffers grow only as bytes move, so looking each time that half of them has moved keeps the charge close.
    #[inline]
    pub fn note_moved(&mut self, bytes: usize, socket: BorrowedFd<'_>) {
        self.moved += bytes;
        if self.moved >= (TCP_FLOOR_BYTES + self.charge.amount() / 2) / 2 {
            self.was_busy = true;
            self.review(socket, Demand::Growing);
        }
    }

    /// Call it about once a second. Says whether the connection should go: it has accepted nothing for `stalled`,
    /// and holds memory that others need.
    pub fn sweep(&mut self, socket: BorrowedFd<'_>, stalled: Duration) -> bool {
        self.moved = 0;
        if self.charge.amount() == 0 {
            return false;
        }
        let demand = if std::mem::take(&mut self.was_busy) { Demand::Steady } else { Demand::Idle };
        self.review(socket, demand);
        let share = self.charge.share();
        stalled >= TCP_STALL
            && self.charge.amount() > TCP_FLOOR_BYTES
            && share.free() < share.limit() / TCP_FRACTION
    }

    #[cold]
    fn review(&mut self, socket: BorrowedFd<'_>, demand: Demand) {
        self.moved = 0;
        let Ok(mut usage) = Usage::of(socket) else { return };
        let size = next_size(self.size, demand, usage.sizes(), &self.charge);
        if size != self.size && apply(socket, self.size, size).is_ok() {
            self.size = size;
            usage = Usage::of(socket).unwrap_or(usage);
        }
        self.charge.resize(
            if self.size == FLOOR { usage.held() } else { usage.bound() }.saturating_sub(2 * TCP_FLOOR_BYTES),
        );
    }

    /// Call it before the socket is closed, so that what its peer does not read is freed with it.
    pub fn release(&self, socket: BorrowedFd<'_>) {
        let is_heavy = Usage::of(socket).is_ok_and(|usage| usage.unacknowledged as usize > TCP_FLOOR_BYTES);
        let socket = SockRef::from(&socket);
        let _ = match is_heavy {
            true => socket.set_linger(Some(Duration::ZERO)),
            false => socket.set_tcp_user_timeout(Some(TCP_STALL)),
        };
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Demand {
    Growing,
    Steady,
    Idle,
}

fn is_short(share: &Share) -> bool {
    share.free() < share.limit() / 2
}

/// `actual` is what the kernel has made of both buffers together.
fn next_size(size: Size, demand: Demand, actual: usize, charge: &Charge) -> Size {
    let allowed = charge.share().free().saturating_add(charge.amount()) / TCP_FRACTION;
    // A power of two, so that small changes of what is free cost no system call.
    let most = 1 << (allowed / 2).max(TCP_FLOOR_BYTES).ilog2();
    match (size, demand) {
        (_, Demand::Idle) if is_short(charge.share()) => FLOOR,
        (Size::Autotuned | Size::Frozen, _) if actual <= allowed => Size::Autotuned,
        (Size::Autotuned | Size::Frozen, _) if actual / 2 <= allowed => Size::Frozen,
        (Size::Autotuned | Size::Frozen, _) => Size::Fixed(most),
        (FLOOR, Demand::Growing) if allowed >= TCP_AUTOTUNE_BYTES => Size::Autotuned,
        (Size::Fixed(bytes), Demand::Growing) => {
            Size::Fixed(most.min(bytes.saturating_mul(4)).max(bytes.min(TCP_KEPT_BYTES)))
        }
        (Size::Fixed(bytes), _) => Size::Fixed(most.max(TCP_KEPT_BYTES).min(bytes)),
    }
}

fn apply(socket: BorrowedFd<'_>, before: Size, size: Size) -> io::Result<()> {
    let bytes = match (before, size) {
        (_, Size::Fixed(bytes)) => bytes,
        (_, Size::Frozen) => return set_option(socket, SOL_SOCKET, SO_BUF_LOCK, BOTH_LOCKED),
        (Size::Frozen, Size::Autotuned) => return unlock(socket),
        (_, Size::Autotuned) => TCP_INITIAL_BYTES,
    };
    set_sizes(socket, bytes)?;
    // The window's ceiling was set from the first size, and does not follow a larger one.
    set_option(socket, libc::IPPROTO_TCP, libc::TCP_WINDOW_CLAMP, bytes)?;
    if size == Size::Autotuned { unlock(socket) } else { Ok(()) }
}

/// The kernel doubles what is asked for. Without `CAP_NET_ADMIN` it grants at most `rmem_max` and `wmem_max`.
fn set_sizes(socket: BorrowedFd<'_>, bytes: usize) -> io::Result<()> {
    for (forced, plain) in [(SO_RCVBUFFORCE, SO_RCVBUF), (SO_SNDBUFFORCE, SO_SNDBUF)] {
        if bytes <= TCP_INITIAL_BYTES || set_option(socket, SOL_SOCKET, forced, bytes / 2).is_err() {
            set_option(socket, SOL_SOCKET, plain, bytes / 2)?;
        }
    }
    Ok(())
}

fn unlock(socket: BorrowedFd<'_>) -> io::Result<()> {
    set_option(socket, SOL_SOCKET, SO_BUF_LOCK, 0)
}

fn set_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: usize) -> io::Result<()> {
    let value = c_int::try_from(value).unwrap_or(c_int::MAX);
    let length = size_of_val(&value) as libc::socklen_t;
    // SAFETY: `value` is readable for the length given.
    check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), length) })
}

/// The first words of `SO_MEMINFO`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Usage {
    received: u32,
    receive_buffer: u32,
    _in_device_queues: u32,
    send_buffer: u32,
    _reserved_ahead: u32,
    unacknowledged: u32,
}

impl Usage {
    fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut usage = Self::default();
        let mut length = size_of_val(&usage) as libc::socklen_t;
        // SAFETY: `usage` is writable for `length` bytes, and any bytes are valid integers.
        check(unsafe {
            libc::getsockopt(
                socket.as_raw_fd(),
                SOL_SOCKET,
                libc::SO_MEMINFO,
                (&raw mut usage).cast(),
                &mut length,
            )
        })?;
        Ok(usage)
    }

    fn sizes(self) -> usize {
        self.receive_buffer as usize + self.send_buffer as usize
    }

    fn held(self) -> usize {
        self.received as usize + self.unacknowledged as usize
    }

    /// A buffer that has shrunk still holds what it held.
    fn bound(self) -> usize {
        self.receive_buffer.max(self.received) as usize + self.send_buffer.max(self.unacknowledged) as usize
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const MIB: usize = 1 << 20;

    fn accepted() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        start_at_floor(&listener).unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (socket, _) = listener.accept().unwrap();
        hold_at_floor(&socket).unwrap();
        (socket, client)
    }

    #[test]
    fn any_number_of_busy_connections_fit_the_share_and_idle_ones_return_it() {
        let share = Share::new(4 * MIB);
        let mut connections: Vec<_> = (0..200).map(|_| (accepted(), TcpBuffers::new(&share))).collect();
        for _ in 0..4 {
            for ((socket, _), buffers) in &mut connections {
                buffers.note_moved(MIB, socket.as_fd());
            }
        }
        let sizes = |connections: &[((TcpStream, _), _)]| -> usize {
            connections.iter().map(|((socket, _), _)| Usage::of(socket.as_fd()).unwrap().sizes()).sum()
        };
        let floors = connections.len() * 2 * TCP_FLOOR_BYTES;
        assert_eq!(sizes(&connections), floors + share.used());
        assert!((2 * MIB..=4 * MIB).contains(&share.used()), "{}", share.used());

        for _ in 0..2 {
            for ((socket, _), buffers) in &mut connections {
                assert!(!buffers.sweep(socket.as_fd(), Duration::ZERO));
            }
        }
        assert!(share.used() <= 2 * MIB);
        drop(connections);
        assert_eq!(share.used(), 0);
    }

    #[test]
    fn plenty_of_memory_leaves_a_busy_connection_to_autotuning_until_it_takes_too_much() {
        let charge = Share::new(64 * MIB).force(0);
        assert_eq!(next_size(FLOOR, Demand::Growing, 0, &charge), Size::Autotuned);
        assert_eq!(next_size(Size::Autotuned, Demand::Idle, 8 * MIB, &charge), Size::Autotuned);
        assert_eq!(next_size(Size::Autotuned, Demand::Growing, 9 * MIB, &charge), Size::Frozen);
        assert_eq!(next_size(Size::Frozen, Demand::Steady, 17 * MIB, &charge), Size::Fixed(4 * MIB));
    }
}
