//! What a shard holds besides its queues, and the pause in reading that keeps each kind within its bound.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use relayd_common::limits::shard::{TRANSIT_BYTES, UNWRITTEN_BYTES};
use relayd_derp::Parcel;

#[derive(Default)]
pub(super) struct Pressure {
    /// Bytes that only a close can free: half-read frames, half-written batches and control frames.
    pinned: Cell<usize>,
    pinned_limit: usize,
    /// Connections that are being closed for their pinned bytes.
    evicting: Cell<usize>,
    /// Parcels that wait for room in another shard's inbox.
    in_transit: Cell<usize>,
    /// Connections that have been given something to write and have not had their turn.
    woken_writers: Cell<usize>,
    /// What those hold. If all readers went first, they would fill the queues of receivers that keep up.
    unwritten: Cell<usize>,
    unwritten_limit: usize,
    /// Light readers first, or they would wait for every burst that came before them.
    parked: RefCell<VecDeque<Waker>>,
    /// Counts the times that readers were let go, so that each parks once in between.
    round: Cell<u32>,
}

/// One reader's standing among those that wait.
#[derive(Default)]
pub(super) struct Parking {
    /// The round in which it last had to wait.
    round: Option<u32>,
    /// Whether its last read was a small one.
    pub is_light: bool,
}

impl Pressure {
    pub fn new(pinned_limit: usize, queue_limit: usize) -> Self {
        Self { pinned_limit, unwritten_limit: (queue_limit / 4).min(UNWRITTEN_BYTES), ..Self::default() }
    }

    #[inline]
    fn is_high(&self) -> bool {
        self.pinned.get() > self.pinned_limit
            || self.in_transit.get() > TRANSIT_BYTES
            || self.unwritten.get() > self.unwritten_limit
    }

    /// Well below, so that all who wait are not woken for the sake of one read.
    fn is_low(&self) -> bool {
        self.pinned.get() <= self.pinned_limit
            && self.in_transit.get() <= TRANSIT_BYTES / 2
            && self.unwritten.get() <= self.unwritten_limit / 2
    }

    #[inline]
    pub fn poll_may_read(&self, reader: &mut Parking, cx: &Context<'_>) -> Poll<()> {
        if !self.is_high() {
            return Poll::Ready(());
        }
        if reader.round.replace(self.round.get()) != Some(self.round.get()) {
            let mut parked = self.parked.borrow_mut();
            if reader.is_light {
                parked.push_front(cx.waker().clone())
            } else {
                parked.push_back(cx.waker().clone())
            }
        }
        Poll::Pending
    }

    #[inline]
    fn replace(&self, total: &Cell<usize>, before: usize, after: usize) {
        total.set(total.get() - before + after);
        if after < before && !self.parked.borrow().is_empty() && self.is_low() {
            self.round.update(|round| round.wrapping_add(1));
            self.parked.take().into_iter().for_each(Waker::wake);
        }
    }

    #[inline]
    pub fn replace_pinned(&self, before: usize, after: usize) {
        self.replace(&self.pinned, before, after);
    }

    #[inline]
    pub fn replace_woken(&self, before: Option<usize>, after: Option<usize>) {
        self.woken_writers
            .update(|count| count + usize::from(after.is_some()) - usize::from(before.is_some()));
        self.replace(&self.unwritten, before.unwrap_or(0), after.unwrap_or(0));
    }

    #[inline]
    pub fn woken_writers(&self) -> usize {
        self.woken_writers.get()
    }

    #[inline]
    pub fn is_filling(&self) -> bool {
        self.pinned.get() > self.pinned_limit / 8
    }

    /// The pinned bytes that closes must free. It aims an eighth below the limit, so that this is rare.
    #[inline]
    pub fn excess(&self) -> Option<usize> {
        let is_due = self.pinned.get() > self.pinned_limit && self.evicting.get() == 0;
        is_due.then(|| self.pinned.get() - self.pinned_limit / 8 * 7)
    }

    pub fn note_evicting(&self) {
        self.evicting.update(|count| count + 1);
    }

    pub fn note_evicted(&self) {
        self.evicting.update(|count| count - 1);
    }

    pub fn bytes(&self) -> usize {
        self.pinned.get() + self.in_transit.get()
    }
}

/// One connection's parcels that wait for room in another shard's inbox, in order.
#[derive(Default)]
pub(super) struct Transit(VecDeque<Parcel>);

impl Transit {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn front(&self) -> Option<&Parcel> {
        self.0.front()
    }

    pub fn push(&mut self, parcel: Parcel, pressure: &Pressure) {
        pressure.replace(&pressure.in_transit, 0, parcel.bytes());
        self.0.push_back(parcel);
    }

    pub fn pop(&mut self, pressure: &Pressure) -> Option<Parcel> {
        let parcel = self.0.pop_front()?;
        pressure.replace(&pressure.in_transit, parcel.bytes(), 0);
        if self.0.is_empty() {
            self.0 = VecDeque::new();
        }
        Some(parcel)
    }
}
