use std::io;
use std::ptr::null_mut;

use libc::{iovec, mmsghdr};
use relayd_common::limits::udp::{MIN_RECEIVE_MESSAGES, RECEIVE_BYTES, RECEIVE_MESSAGES, RECEIVES_PER_TURN};
use relayd_common::{Tally, UdpPath};

use super::header::{Envelope, empty_header};
use super::slots::Slots;
use super::{BatchSocket, IoDrop};
use crate::Driver;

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
