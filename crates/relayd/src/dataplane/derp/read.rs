//! The half of a connection's task that reads and routes.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::pin::pin;
use std::task::Poll;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::derp::{LIGHT_READ_PARCELS, OVERFLOW_PAUSE};
use relayd_derp::{Close, Command, Turn};
use relayd_runtime::{ReadError, Received};

use super::conn::{Conn, HalfRead};
use super::metered;
use super::migrate::Departure;
use super::pressure::{Parking, Transit};
use super::shard::Shard;

impl Conn {
    /// Goes on until the connection ends, or should move.
    pub(super) async fn read(
        &self,
        shard: &Shard,
        early_data: Vec<u8>,
        transit: &mut Transit,
    ) -> Result<Departure, Close> {
        let mut reader = self.stream.reader();
        let mut read_at = shard.derp.core.clock.now();
        let mut pause = self.take_turn(shard, transit, read_at, move |feed| {
            feed(&early_data);
            Ok(())
        })?;
        let mut parking = Parking::default();
        loop {
            if !transit.is_empty() {
                Box::pin(shard.forward(transit)).await;
            }
            if let Some(pause) = pause {
                Box::pin(metered::wait(shard, &self.connection, pause)).await;
            }
            if self.overflowing.take() && reader.is_behind() {
                self.held_until.set(Some(shard.derp.core.clock.now() + OVERFLOW_PAUSE));
            }
            if let Some(until) = self.held_until.get() {
                // Boxed, because an idle connection should not pay for the timer.
                Box::pin(self.wait_for_release(shard, until)).await;
            }
            if self.affinity.borrow().is_due(read_at)
                && let Some(departure) = self.consider_moving(shard, read_at)
            {
                return Ok(departure);
            }
            let mut read = pin!(reader.read(&shard.buffers));
            // Asked at every poll, since a read may have waited long before its bytes come.
            let read = poll_fn(|cx| match shard.pressure.poll_may_read(&mut parking, cx) {
                Poll::Ready(()) => read.as_mut().poll(cx),
                Poll::Pending => Poll::Pending,
            });
            let received = read.await.map_err(close_reason)?;
            read_at = shard.derp.core.clock.now();
            pause = self.take_turn(shard, transit, read_at, |feed| self.unwrap(received, feed))?;
            parking.is_light = shard.last_parcels.get() <= LIGHT_READ_PARCELS;
        }
    }

    async fn wait_for_release(&self, shard: &Shard, until: Moment) {
        let released =
            poll_fn(|_| if self.held_until.get().is_none() { Poll::Ready(()) } else { Poll::Pending });
        let _ = tokio::time::timeout_at(shard.derp.core.clock.instant(until), released).await;
        self.held_until.set(None);
    }

    /// Feeds the DERP bytes of one read, without their TLS records and WebSocket frames.
    #[inline]
    fn unwrap(&self, received: Received<'_>, feed: &mut dyn FnMut(&[u8])) -> Result<(), Close> {
        let Some(websocket) = &self.websocket else { return received.deliver(feed).map_err(close_reason) };
        let mut websocket = websocket.borrow_mut();
        let mut decoded = Ok(());
        let delivered =
            received.deliver(|frames| decoded = decoded.and_then(|()| websocket.decode(frames, &mut *feed)));
        if websocket.owes_pong() {
            self.wake();
        }
        decoded.and(delivered.map_err(close_reason))
    }

    /// Routes the bytes that `deliver` feeds it, and sends the parcels on their way. Returns how long a rate
    /// forbids the next read.
    #[inline]
    fn take_turn(
        &self,
        shard: &Shard,
        transit: &mut Transit,
        now: Moment,
        deliver: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Close>,
    ) -> Result<Option<Duration>, Close> {
        let counters = shard.counters();
        let mut sender = self.sender.borrow_mut();
        let outcome = {
            let mut outbox = shard.outbox.borrow_mut();
            let pool = &mut shard.memory.borrow_mut().pool;
            let mut turn = Turn { table: &shard.derp.core.table, counters, outbox: &mut outbox, now };
            if let Some(limiter) = shard.derp.metering.limiter.if_on()
                && !self.connection.flags.internal
            {
                metered::feed(limiter, &self.connection, &mut sender, &mut turn, pool, deliver)
            } else {
                let mut routed = Ok(());
                let mut read = 0;
                let delivered = deliver(&mut |bytes| {
                    read += bytes.len() as u64;
                    routed = routed.and_then(|()| sender.feed(bytes, &mut turn, pool));
                });
                metered::count(&self.connection, read);
                routed.and(delivered).map(|()| None)
            }
        };
        let packets = sender.end_turn(counters);
        let before = self.reading.get();
        let since = if packets == 0 && before.bytes > 0 { before.since } else { now };
        self.reading.set(HalfRead { bytes: sender.buffered() + self.stream.buffered(), since });
        drop(sender);
        self.count_pinned(shard);

        if packets > 0 {
            shard.note_packets(packets, !self.is_answered.take() || packets > 1);
            self.vote(shard);
        }
        shard.last_parcels.set(shard.outbox.borrow().parcels.len());
        shard.dispatch(transit, now);
        shard.relieve(now);
        while let Some(command) = shard.outbox.borrow_mut().commands.pop() {
            self.obey(command, shard);
        }
        outcome
    }

    #[inline]
    fn vote(&self, shard: &Shard) {
        let mut affinity = self.affinity.borrow_mut();
        for parcel in shard.outbox.borrow().parcels.iter().filter(|parcel| parcel.load.packets > 0) {
            let its_shard = shard.derp.places.of(parcel.to).shard;
            shard.has_crossed.update(|any| any || its_shard != shard.index);
            affinity.vote(its_shard, parcel.load.packets);
            self.connection.set_last_peer(parcel.to);
        }
    }

    #[cold]
    fn obey(&self, command: Command, shard: &Shard) {
        let derp = &shard.derp;
        match command {
            Command::Contested => derp.tell_duplicates(&self.connection.account),
            Command::Watch => {
                self.watcher.get_or_init(|| derp.watch(&self.connection));
                self.wake();
            }
            Command::ClosePeer(key) => drop(derp.close_key(&key, Close::ClosedByMeshPeer)),
        }
    }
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
