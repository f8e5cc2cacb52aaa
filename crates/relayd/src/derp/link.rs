//! The task that reads and writes one logged-in connection.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::derp::OVERFLOW_PAUSE;
use relayd_derp::{Backlog, Close, Command, Discard, Holds, Load, Parcel, SendQueue, Sender, Turn, Watcher};
use relayd_runtime::{ReadError, Stream};
use relayd_sessions::Connection;

use super::Signal;
use super::metered;
use super::shard::Shard;

pub(super) struct Link {
    pub connection: Arc<Connection>,
    stream: Stream,
    queue: RefCell<SendQueue>,
    holds: RefCell<Holds>,
    /// The packets in the write under way, and when it last made progress.
    writing: Cell<Option<(Load, Moment)>>,
    /// Whether it counts among [`Shard::woken_writers`].
    woken: Cell<bool>,
    held_until: Cell<Option<Moment>>,
    overflowing: Cell<bool>,
    /// Set once a mesh peer has asked who is connected.
    watcher: OnceCell<Arc<Watcher>>,
    waker: RefCell<Waker>,
}

impl Link {
    pub fn new(connection: Arc<Connection>, stream: Stream) -> Self {
        let (queue, holds, writing, woken, held_until, overflowing, watcher) = Default::default();
        Self {
            connection,
            stream,
            queue,
            holds,
            writing,
            woken,
            held_until,
            overflowing,
            watcher,
            waker: RefCell::new(Waker::noop().clone()),
        }
    }

    #[inline]
    pub fn wake(&self) {
        self.waker.borrow().wake_by_ref();
    }

    #[inline]
    fn set_woken(&self, woken: bool, shard: &Shard) {
        let was_woken = self.woken.replace(woken);
        shard.woken_writers.update(|count| count + usize::from(woken) - usize::from(was_woken));
    }

    pub fn close(&self, reason: Close) {
        self.connection.request_close(reason);
        self.wake();
    }

    pub fn signal(&self, signal: Signal) {
        match signal {
            Signal::Hold(until) => self.held_until.set(Some(until)),
            Signal::Overflowing => self.overflowing.set(true),
            Signal::Release if self.held_until.take().is_none() => {}
            Signal::Release | Signal::Wake => self.wake(),
        }
    }

    /// Queues a parcel for this client. Returns what its sender should be told, if anything.
    #[inline]
    pub fn enqueue(&self, parcel: Parcel, shard: &Shard, now: Moment) -> Option<Signal> {
        let (mut queue, from) = (self.queue.borrow_mut(), parcel.from);
        if queue.is_empty() && self.writing.get().is_none() {
            self.set_woken(true, shard);
            self.wake();
        }
        let Backlog { its_bytes, overflowed } =
            queue.push(parcel, &mut shard.memory.borrow_mut(), &shard.counters().discards, now);
        let hold = self.holds.borrow_mut().hold(from, its_bytes, queue.bytes(), now).map(Signal::Hold);
        hold.or((overflowed && its_bytes * 2 >= queue.bytes()).then_some(Signal::Overflowing))
    }

    /// Does for a client that is not reading what its next write would have done.
    pub fn check(&self, shard: &Shard, now: Moment) {
        if let Some((_, progressed)) = self.writing.get() {
            self.queue.borrow_mut().drop_stale(
                &mut shard.memory.borrow_mut(),
                &shard.counters().discards,
                now,
            );
            if shard.context.settings.timeouts.is_stalled(now.since(progressed), self.connection.is_mesh()) {
                self.close(Close::WriteStalled);
            }
        }
    }

    /// Counts what will never be written, and lets held senders go.
    pub fn abandon(&self, shard: &Shard) {
        self.set_woken(false, shard);
        let discards = &shard.counters().discards;
        discards.add(Discard::ReceiverGone, self.writing.take().map_or(0, |(load, _)| load.packets.into()));
        self.queue.borrow_mut().abandon(&mut shard.memory.borrow_mut(), discards);
        self.release_senders(shard);
        if self.watcher.get().is_some() {
            shard.context.derp.unwatch(self.connection.route);
        }
    }

    #[cold]
    fn obey(&self, command: Command, shard: &Shard) {
        let context = &shard.context;
        match command {
            Command::Contested => context.derp.tell_duplicates(&self.connection.account),
            Command::Watch => {
                self.watcher.get_or_init(|| context.derp.watch(&self.connection, &context.table));
                self.wake();
            }
            Command::ClosePeer(key) => drop(super::close_key(context, &key, Close::ClosedByMeshPeer)),
        }
    }

    /// Tops the queue up with news for a watcher, and says whether there is anything to write.
    #[inline]
    fn has_work(&self, shard: &Shard) -> bool {
        if let Some(watcher) = self.watcher.get()
            && let frames = watcher.next_frames(&shard.context.table)
            && !frames.is_empty()
        {
            self.enqueue(Parcel::control(self.connection.route, frames), shard, shard.context.clock.now());
        }
        !self.queue.borrow().is_empty()
    }

    #[inline]
    fn release_senders(&self, shard: &Shard) {
        while let Some(sender) = self.holds.borrow_mut().release(self.queue.borrow().bytes()) {
            shard.signal(sender, Signal::Release);
        }
    }

    /// Serves the connection to its end. `waiting` holds its parcels for shards that are behind.
    pub async fn run(
        &self,
        shard: &Shard,
        sender: &mut Sender,
        early_data: Vec<u8>,
        waiting: &mut VecDeque<Parcel>,
    ) -> Close {
        poll_fn(|cx| Poll::Ready(self.waker.replace(cx.waker().clone()))).await;
        let (mut writing, mut reading) =
            (pin!(self.write(shard)), pin!(self.read(shard, sender, early_data, waiting)));
        let reason = poll_fn(|cx| {
            if let Some(reason) = self.connection.close_request() {
                return Poll::Ready(reason);
            }
            match writing.as_mut().poll(cx) {
                Poll::Pending => reading.as_mut().poll(cx).map(|Err(reason)| reason),
                Poll::Ready(Err(reason)) => Poll::Ready(reason),
            }
        })
        .await;
        if shard.draining.get() { Close::Shutdown } else { reason }
    }

    async fn read(
        &self,
        shard: &Shard,
        sender: &mut Sender,
        early_data: Vec<u8>,
        waiting: &mut VecDeque<Parcel>,
    ) -> Result<Infallible, Close> {
        let mut reader = self.stream.reader();
        let mut pause = take_turn(self, shard, sender, waiting, move |feed| {
            feed(&early_data);
            Ok(())
        })?;
        loop {
            if !waiting.is_empty() {
                shard.forward(waiting).await;
            }
            if let Some(pause) = pause {
                Box::pin(metered::wait(shard, &self.connection, pause)).await;
            }
            if self.overflowing.take() && reader.is_behind() {
                self.held_until.set(Some(shard.context.clock.now() + OVERFLOW_PAUSE));
            }
            if let Some(until) = self.held_until.get() {
                // Boxed, because an idle connection should not pay for the timer.
                Box::pin(self.wait_for_release(shard, until)).await;
            }
            let received = reader.read(&shard.buffers).await.map_err(close_reason)?;
            pause = take_turn(self, shard, sender, waiting, |feed| received.deliver(feed))?;
        }
    }

    async fn wait_for_release(&self, shard: &Shard, until: Moment) {
        let released =
            poll_fn(|_| if self.held_until.get().is_none() { Poll::Ready(()) } else { Poll::Pending });
        let _ = tokio::time::timeout_at(shard.context.clock.instant(until), released).await;
        self.held_until.set(None);
    }

    async fn write(&self, shard: &Shard) -> Result<Infallible, Close> {
        let (counters, clock, mut batch) = (shard.counters(), shard.context.clock, Vec::new());
        loop {
            let has_work = poll_fn(|_| match (self.has_work(shard), shard.draining.get()) {
                (false, false) => Poll::Pending,
                (has_work, _) => Poll::Ready(has_work),
            });
            if !has_work.await {
                // Closing now could reset the connection and lose its last packets, so the reader ends it.
                Box::pin(self.stream.finish()).await.map_err(|_| Close::WriteFailed)?;
                return std::future::pending().await;
            }
            let load = {
                let (mut memory, now) = (shard.memory.borrow_mut(), clock.now());
                let load = self.queue.borrow_mut().take(&mut batch, &mut memory, &counters.discards, now);
                self.writing.set(Some((load, now)));
                self.stream
                    .seal(&mut batch, &mut memory.pool, &shard.buffers)
                    .map_err(|_| Close::TlsFailed)?;
                load
            };
            self.set_woken(false, shard);
            self.release_senders(shard);
            while !batch.is_empty() {
                let written =
                    self.stream.write(&mut batch, shard.woken_writers.get()).await.map_err(write_failure)?;
                self.stream.advance(&mut batch, written, &mut shard.memory.borrow_mut().pool, &shard.buffers);
                let now = clock.now();
                self.holds.borrow_mut().note_written(written, now);
                self.writing.set(Some((load, now)));
            }
            self.writing.set(None);
            self.connection.sent.add(load.packets.into(), load.bytes.into());
            let total = if self.connection.is_mesh() { &counters.sent_in_mesh } else { &counters.sent };
            total.add(load.packets.into(), load.bytes.into());
        }
    }
}

/// Routes the plaintext that `deliver` feeds it, and sends the parcels on their way. Returns how long a rate
/// forbids the next read.
#[inline]
fn take_turn(
    link: &Link,
    shard: &Shard,
    sender: &mut Sender,
    waiting: &mut VecDeque<Parcel>,
    deliver: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), ReadError>,
) -> Result<Option<Duration>, Close> {
    let (counters, now, mut routed) = (shard.counters(), shard.context.clock.now(), Ok(()));
    let (delivered, pause) = {
        let (mut outbox, mut memory) = (shard.outbox.borrow_mut(), shard.memory.borrow_mut());
        let mut turn = Turn { table: &shard.context.table, counters, outbox: &mut outbox, now };
        if let Some(limiter) = shard.context.metering.limiter.if_on()
            && !link.connection.traits.resident
        {
            metered::feed(
                (limiter, &link.connection),
                (sender, &mut turn, &mut memory.pool),
                &mut routed,
                deliver,
            )
        } else {
            let mut feed = |plaintext: &[u8]| {
                routed = routed.and_then(|()| sender.feed(plaintext, &mut turn, &mut memory.pool))
            };
            (deliver(&mut feed), None)
        }
    };
    sender.end_turn(counters);
    shard.dispatch(waiting, now);
    while let Some(command) = shard.outbox.borrow_mut().commands.pop() {
        link.obey(command, shard);
    }
    routed.and(delivered.map_err(close_reason)).map(|()| pause)
}

fn write_failure(error: std::io::Error) -> Close {
    if error.kind() == ErrorKind::Unsupported { Close::TlsRekeyUnsupported } else { Close::WriteFailed }
}

fn close_reason(error: ReadError) -> Close {
    match error {
        ReadError::Closed => Close::ClientClosed,
        ReadError::Socket(error) if error.kind() == ErrorKind::ConnectionReset => Close::ClientClosed,
        ReadError::Socket(_) => Close::ReadFailed,
        ReadError::Tls(_) => Close::TlsFailed,
        ReadError::Rekey => Close::TlsRekeyUnsupported,
    }
}
