use std::io;
use std::os::fd::AsRawFd;
use std::ptr::null_mut;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use libc::{iovec, mmsghdr};
use relayd_common::offload::RECEIVE_MESSAGES;
use relayd_common::{Tally, UdpPath};
use socket2::Socket;

use super::header::{Envelope, empty_header};
use super::{BatchSocket, IoDrop};
use crate::Driver;
use crate::host::check;

/// Messages in one receive call however large they are.
const MIN_RECEIVE_MESSAGES: usize = 4;
/// What one receive call aims for, so that the bytes are still in the CPU's cache when they are sent.
const RECEIVE_BYTES: usize = 256 << 10;
/// Full receive calls in a row, after which the rest of the shard gets a turn.
const RECEIVES_PER_TURN: usize = 4;

/// Datagrams from one sender, back to back. Each has `segment` bytes, but the last may have fewer.
#[derive(Clone, Copy, Debug)]
pub struct Train<'a> {
    pub from: UdpPath,
    pub bytes: &'a [u8],
    /// Never zero, even for an empty datagram.
    pub segment: usize,
}

/// The buffers of one batch, and the pace at which batches are taken.
pub struct Receiver {
    driver: Driver,
    slots: Slots,
    /// These point into the slots, the envelopes and the vectors, none of which is ever resized.
    headers: Vec<mmsghdr>,
    envelopes: Vec<Envelope>,
    _vectors: Vec<iovec>,
    received: usize,
    /// Messages to ask for next.
    wanted: usize,
    full_batches: usize,
}

impl Receiver {
    /// A message of more than `message_bytes` is dropped.
    pub fn new(driver: Driver, message_bytes: usize) -> io::Result<Self> {
        let slots = Slots::new(RECEIVE_MESSAGES, message_bytes)?;
        let vector = |index| iovec { iov_base: slots.start_of(index).cast(), iov_len: message_bytes };
        let mut vectors: Vec<_> = (0..RECEIVE_MESSAGES).map(vector).collect();
        let mut envelopes = vec![Envelope::new(); RECEIVE_MESSAGES];
        let mut headers = vec![empty_header(); RECEIVE_MESSAGES];
        for ((header, envelope), vector) in headers.iter_mut().zip(&mut envelopes).zip(&mut vectors) {
            header.msg_hdr.msg_iov = vector;
            header.msg_hdr.msg_iovlen = 1;
            envelope.lend(header);
        }
        let wanted = MIN_RECEIVE_MESSAGES;
        Ok(Self {
            driver,
            slots,
            headers,
            envelopes,
            _vectors: vectors,
            received: 0,
            wanted,
            full_batches: 0,
        })
    }

    /// Waits for the next batch, and yields to the shard's other tasks if one is ready at once. Fails
    /// only when the runtime is shutting down.
    pub async fn receive(&mut self, socket: &BatchSocket, drops: &Tally<IoDrop>) -> io::Result<()> {
        if self.full_batches >= RECEIVES_PER_TURN || self.driver.is_ring_due() {
            self.full_batches = 0;
            self.driver.end_turn().await;
        }
        loop {
            let mut ready = socket.io.readable().await?;
            match self.fill(socket) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => drops.add(IoDrop::Unreadable, 1),
                _ => {}
            }
            if self.received == self.wanted {
                self.full_batches += 1;
            } else {
                // A short batch has emptied the socket, so no further call need find that out.
                ready.clear_ready();
                self.full_batches = 0;
            }
            if self.received > 0 {
                self.take_stock(drops);
                return Ok(());
            }
        }
    }

    /// Takes a batch without waiting, so that many sockets can share one receiver. Says whether more may be there.
    pub fn receive_now(&mut self, socket: &BatchSocket, drops: &Tally<IoDrop>) -> bool {
        self.forget_batch();
        let filled = socket.io.try_io(tokio::io::Interest::READABLE, |_| match self.fill(socket) {
            // A short batch has emptied the socket, and this error tells tokio so.
            Ok(()) if self.received < self.wanted => Err(io::ErrorKind::WouldBlock.into()),
            outcome => outcome,
        });
        if filled.as_ref().is_err_and(|error| {
            !matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
        }) {
            drops.add(IoDrop::Unreadable, 1);
        }
        if self.received > 0 {
            self.take_stock(drops);
        }
        filled.is_ok()
    }

    /// The last batch, in order of arrival.
    #[inline]
    pub fn trains(&self) -> impl Iterator<Item = Train<'_>> {
        let messages = self.headers[..self.received].iter().zip(&self.envelopes).enumerate();
        messages.filter(|(_, (header, _))| !is_cut_short(header)).map(|(index, (header, envelope))| {
            let (from, segment) = envelope.open(header);
            // SAFETY: the kernel wrote this many bytes to the slot, and only `fill` writes there again,
            // which needs the borrow of `self` to have ended.
            let bytes =
                unsafe { std::slice::from_raw_parts(self.slots.start_of(index), header.msg_len as usize) };
            Train { from, bytes, segment: segment.unwrap_or(bytes.len()).max(1) }
        })
    }

    fn forget_batch(&mut self) {
        // The kernel has overwritten the lengths in the headers that it used.
        let used = std::mem::take(&mut self.received);
        for (header, envelope) in self.headers[..used].iter_mut().zip(&mut self.envelopes) {
            envelope.lend(header);
        }
    }

    fn fill(&mut self, socket: &BatchSocket) -> io::Result<()> {
        self.forget_batch();
        let headers = self.headers.as_mut_ptr();
        let flags = libc::MSG_DONTWAIT as _;
        // SAFETY: there are at least `wanted` headers, and each describes memory that `self` owns.
        let count = unsafe { libc::recvmmsg(socket.fd(), headers, self.wanted as _, flags, null_mut()) };
        self.received = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
        if self.received < self.wanted {
            socket.follow_gro();
        }
        Ok(())
    }

    /// Sizes the next batch by this one's messages.
    fn take_stock(&mut self, drops: &Tally<IoDrop>) {
        let mut bytes = 0;
        for header in &self.headers[..self.received] {
            bytes += header.msg_len as usize;
            if is_cut_short(header) {
                drops.add(IoDrop::Unreadable, 1);
            }
        }
        self.wanted =
            (RECEIVE_BYTES * self.received / bytes.max(1)).clamp(MIN_RECEIVE_MESSAGES, RECEIVE_MESSAGES);
    }
}

#[inline]
fn is_cut_short(header: &mmsghdr) -> bool {
    header.msg_hdr.msg_flags & (libc::MSG_TRUNC | libc::MSG_CTRUNC) != 0
}

const PAGE: usize = 4096;
/// An odd number of cache lines, about one packet's worth. Slots that began at the same offset in their
/// pages would all compete for the same few sets of the L1 cache.
const STAGGER: usize = 23 * 64;

/// Receive buffers. A page costs memory only once a datagram has reached it.
pub(super) struct Slots {
    start: *mut u8,
    stride: usize,
    count: usize,
}

impl Slots {
    pub fn new(count: usize, bytes: usize) -> io::Result<Self> {
        let stride = bytes.next_multiple_of(PAGE) + STAGGER;
        let access = libc::PROT_READ | libc::PROT_WRITE;
        let kind = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping, at an address of the kernel's choice, overlaps nothing.
        let start = unsafe { libc::mmap(null_mut(), count * stride, access, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the range is that mapping, and the advice changes none of its contents.
        unsafe { libc::madvise(start, count * stride, libc::MADV_NOHUGEPAGE) };
        Ok(Self { start: start.cast(), stride, count })
    }

    /// Where a slot begins, for `index` below the count.
    pub fn start_of(&self, index: usize) -> *mut u8 {
        self.start.wrapping_add(index * self.stride)
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever borrowed from it also borrowed its owner.
        unsafe { libc::munmap(self.start.cast(), self.count * self.stride) };
    }
}

// Datagrams that the kernel dropped before they were read.

/// The kernel's count for one socket. It is fetched when asked for, so the packet path pays nothing.
#[derive(Default)]
pub struct Overflows(Mutex<(Weak<Socket>, u64)>);

impl Overflows {
    /// Follows `socket` while the result lives, so that a count which outlives it does not hold its port.
    pub fn watch(&self, socket: &Socket) -> io::Result<Arc<Socket>> {
        let socket = Arc::new(socket.try_clone()?);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0 = Arc::downgrade(&socket);
        Ok(socket)
    }

    pub fn total(&self) -> u64 {
        let (socket, total) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Ok(count)) = socket.upgrade().map(|socket| kernel_count(&socket)) {
            // The kernel's count wraps at 32 bits.
            *total += u64::from(count.wrapping_sub(*total as u32));
        }
        *total
    }
}

fn kernel_count(socket: &Socket) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut info = [0u32; DROPS + 1];
    let fd = socket.as_raw_fd();
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `info`, which outlives the call.
    check(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, info.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(info[DROPS])
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn what_is_not_received_is_counted() {
        let (socket, overflows) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Overflows::default());
        let watched = overflows.watch(&socket.try_clone().unwrap().into()).unwrap();
        watched.set_recv_buffer_size(4096).unwrap();
        socket.set_nonblocking(true).unwrap();
        for _ in 0..100 {
            socket.send_to(&[0; 1000], socket.local_addr().unwrap()).unwrap();
        }
        let (mut received, start) = (0, Instant::now());
        while received + overflows.total() != 100 {
            received += u64::from(socket.recv(&mut [0; 1000]).is_ok());
            assert!(start.elapsed() < Duration::from_secs(30));
        }
        drop(watched);
        assert!(received < 100);
        assert_eq!(overflows.total(), 100 - received);
    }
}
