use std::io;
use std::marker::PhantomData;

use libc::{iovec, mmsghdr};
use relayd_common::offload::{Gso, SEND_BYTES};
use relayd_common::{Tally, UdpPath, Volume};

use super::header::{Envelope, empty_header};
use super::{BatchSocket, IoDrop};

/// Runs of datagrams that are gathered before they are sent.
const SEND_RUNS: usize = 128;
/// Datagrams in one segmented send: the limit of kernels before 6.9.
const SEND_SEGMENTS: usize = 64;

/// The working memory of [`Sending`], kept from batch to batch so that none allocates.
pub struct Sender {
    messages: Vec<Message>,
    runs: Vec<Run>,
    headers: Vec<mmsghdr>,
    envelopes: Vec<Envelope>,
    vectors: Vec<iovec>,
}

/// One send: equal datagrams for one destination, of which only the last may be shorter.
#[derive(Clone, Copy)]
struct Message {
    to: UdpPath,
    segment: usize,
    packets: usize,
    bytes: usize,
    first_run: usize,
    last_run: usize,
}

/// Whole datagrams that lie back to back in the caller's memory.
#[derive(Clone, Copy)]
struct Run {
    memory: iovec,
    /// The next run of the same message.
    next: Option<usize>,
}

impl Default for Sender {
    fn default() -> Self {
        Self {
            messages: Vec::with_capacity(SEND_RUNS),
            runs: Vec::with_capacity(SEND_RUNS),
            headers: vec![empty_header(); SEND_RUNS],
            envelopes: vec![Envelope::new(); SEND_RUNS],
            vectors: Vec::with_capacity(SEND_RUNS),
        }
    }
}

impl Sender {
    /// Begins a batch. What the kernel takes is added to `sent`, and the rest to `drops`.
    pub fn begin<'a>(
        &'a mut self,
        socket: &'a BatchSocket,
        sent: &'a Volume,
        drops: &'a Tally<IoDrop>,
    ) -> Sending<'a> {
        self.messages.clear();
        self.runs.clear();
        Sending { work: self, socket, gso: socket.gso(), sent, drops, payloads: PhantomData }
    }
}

/// Gathers borrowed datagrams into as few sends as keep each destination's order. It never waits.
#[must_use = "call `finish`, or the last datagrams are not sent"]
pub struct Sending<'a> {
    work: &'a mut Sender,
    socket: &'a BatchSocket,
    gso: Gso,
    sent: &'a Volume,
    drops: &'a Tally<IoDrop>,
    payloads: PhantomData<&'a [u8]>,
}

impl<'a> Sending<'a> {
    /// Adds datagrams of `segment` bytes each, of which the last may be shorter.
    #[inline]
    pub fn push(&mut self, to: &UdpPath, datagrams: &'a [u8], segment: usize) {
        let segment = segment.max(1);
        if datagrams.len() <= segment {
            return self.push_run(to, datagrams, datagrams.len(), 1);
        }
        for run in datagrams.chunks((SEND_BYTES / segment).clamp(1, SEND_SEGMENTS) * segment) {
            if self.gso == Gso::On || (self.gso == Gso::Unequal && run.len() % segment != 0) {
                self.push_run(to, run, segment.min(run.len()), run.len().div_ceil(segment));
            } else {
                for datagram in run.chunks(segment) {
                    self.push_run(to, datagram, datagram.len(), 1);
                }
            }
        }
    }

    pub fn finish(mut self) {
        self.flush();
    }

    #[inline]
    fn push_run(&mut self, to: &UdpPath, run: &'a [u8], segment: usize, packets: usize) {
        if self.work.runs.len() == SEND_RUNS {
            self.flush();
        }
        let Sender { messages, runs, .. } = &mut *self.work;
        let index = runs.len();
        let bytes = run.len();
        runs.push(Run {
            memory: iovec { iov_base: run.as_ptr().cast_mut().cast(), iov_len: bytes },
            next: None,
        });
        let new = Message { to: *to, segment, packets, bytes, first_run: index, last_run: index };
        // Only a destination's latest message may grow, or its datagrams would change places.
        match messages.iter_mut().rfind(|message| message.to.remote == to.remote) {
            Some(latest) if self.gso == Gso::On && latest.can_take(&new) => {
                runs[latest.last_run].next = Some(index);
                latest.last_run = index;
                latest.packets += packets;
                latest.bytes += bytes;
            }
            _ => messages.push(new),
        }
    }

    fn flush(&mut self) {
        self.write_headers();
        let mut next = 0;
        let mut sent = (0, 0);
        while let Some(&message) = self.work.messages.get(next) {
            let waiting = &self.work.messages[next..];
            // SAFETY: the headers point to envelopes and vectors that have not changed since they were
            // written, and those to payloads that are borrowed for `'a`.
            match unsafe { send(self.socket, &mut self.work.headers[next..next + waiting.len()]) } {
                Ok(count) => {
                    for message in &waiting[..count] {
                        sent = (sent.0 + message.packets, sent.1 + message.bytes);
                    }
                    next += count;
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.count_lost(&error, waiting.iter().map(|message| message.packets).sum());
                    break;
                }
                Err(error) => {
                    // A small MTU or a card without checksum offload. That is one route's trouble, so
                    // segmentation stays on for the rest.
                    let refused =
                        matches!(error.raw_os_error(), Some(libc::EMSGSIZE | libc::EINVAL | libc::EIO));
                    if refused && message.packets > 1 {
                        self.send_unsegmented(&message);
                    } else {
                        self.count_lost(&error, message.packets);
                    }
                    next += 1;
                }
            }
        }
        self.sent.add(sent.0 as u64, sent.1 as u64);
        self.work.messages.clear();
        self.work.runs.clear();
    }

    fn write_headers(&mut self) {
        let Sender { messages, runs, headers, envelopes, vectors } = &mut *self.work;
        vectors.clear();
        for ((message, header), envelope) in messages.iter().zip(headers.iter_mut()).zip(envelopes) {
            let start = vectors.len();
            // It has room for every run, so it does not move.
            vectors.extend(message.memory(runs));
            header.msg_hdr.msg_iov = vectors.as_mut_ptr().wrapping_add(start);
            header.msg_hdr.msg_iovlen = (vectors.len() - start) as _;
            let segment = (message.packets > 1).then_some(message.segment as u16);
            envelope.address(header, &message.to, self.socket.is_ipv6, segment);
        }
    }

    #[cold]
    fn send_unsegmented(&self, message: &Message) {
        let mut envelope = Envelope::new();
        let mut header = empty_header();
        envelope.address(&mut header, &message.to, self.socket.is_ipv6, None);
        header.msg_hdr.msg_iovlen = 1;
        let mut vectors = [iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; SEND_SEGMENTS];
        let mut headers = [header; SEND_SEGMENTS];
        let datagrams = message.memory(&self.work.runs).flat_map(|run| {
            (0..run.iov_len).step_by(message.segment).map(move |at| iovec {
                iov_base: run.iov_base.wrapping_byte_add(at),
                iov_len: message.segment.min(run.iov_len - at),
            })
        });
        for ((header, vector), datagram) in headers.iter_mut().zip(&mut vectors).zip(datagrams) {
            *vector = datagram;
            header.msg_hdr.msg_iov = vector;
        }
        let mut next = 0;
        while next < message.packets {
            // SAFETY: the headers point to the envelope and the vectors above, and those into payloads
            // that are borrowed for `'a`.
            match unsafe { send(self.socket, &mut headers[next..message.packets]) } {
                Ok(count) => {
                    let bytes: u64 =
                        headers[next..next + count].iter().map(|header| u64::from(header.msg_len)).sum();
                    self.sent.add(count as u64, bytes);
                    next += count;
                }
                Err(error) => return self.count_lost(&error, message.packets - next),
            }
        }
    }

    fn count_lost(&self, error: &io::Error, packets: usize) {
        let full = matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS));
        self.drops.add(if full { IoDrop::SendBufferFull } else { IoDrop::SendFailed }, packets as u64);
    }
}

impl Message {
    #[inline]
    fn can_take(&self, more: &Self) -> bool {
        let fits_the_pattern =
            more.segment == self.segment || (more.packets == 1 && more.bytes < self.segment);
        fits_the_pattern
            && more.bytes > 0
            && self.bytes == self.packets * self.segment
            && self.packets + more.packets <= SEND_SEGMENTS
            && self.bytes + more.bytes <= SEND_BYTES
            && self.to.local == more.to.local
    }

    fn memory(&self, runs: &[Run]) -> impl Iterator<Item = iovec> {
        std::iter::successors(runs.get(self.first_run), |run| runs.get(run.next?)).map(|run| run.memory)
    }
}

/// Sends at least the first message, or returns the error that it met.
///
/// # Safety
///
/// Every pointer in the headers must be valid for reads.
unsafe fn send(socket: &BatchSocket, headers: &mut [mmsghdr]) -> io::Result<usize> {
    loop {
        // SAFETY: the count is the slice's own, and the caller vouches for the pointers in it.
        let count = unsafe {
            libc::sendmmsg(socket.fd(), headers.as_mut_ptr(), headers.len() as _, libc::MSG_DONTWAIT as _)
        };
        match usize::try_from(count).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
