//! Where bridged datagrams enter DERP. From the receiver's shard on they are parcels like any other.

use std::sync::Arc;

use relayd_common::Pool;
use relayd_derp::{Discard, Lane, Outbox, Parcel};
use relayd_sessions::{Account, Route};
use tokio::sync::mpsc::error::TrySendError;

use super::mailbox::Message;
use super::server::Derp;

/// Parcels that wait for a move to end.
const DELAYED_PARCELS: usize = 32;

/// One UDP socket's way into DERP.
pub(crate) struct Entrance {
    derp: Arc<Derp>,
    shard: usize,
    outbox: Outbox,
    pool: Pool,
    /// Parcels for a connection that is moving between shards. They go with the next batch.
    delayed: Vec<Parcel>,
}

impl Entrance {
    pub fn new(derp: Arc<Derp>, shard: usize) -> Self {
        Self {
            pool: Pool::new(derp.reserve.clone()),
            derp,
            shard,
            outbox: Outbox::default(),
            delayed: Vec::new(),
        }
    }

    /// Adds a packet for the connection `to`, which is `receiver`'s or leads to it.
    #[inline]
    pub fn post(&mut self, sender: &Account, receiver: &Account, to: Route, packet: &[u8]) {
        let is_foreign = receiver.tenant_id() != 0 && receiver.tenant_id() != sender.tenant_id();
        let lane = if is_foreign { Lane::Foreign(sender.tenant_id()) } else { Lane::Bridged };
        // By its key, so that a sender has one share of the queue however many endpoints it has.
        let from = Route::of_remote(
            sender.key.as_bytes().first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes)),
        );
        self.derp.shards[self.shard].counters.forwarded_out.add(to.is_uplink().into());
        self.outbox.post(from, to, lane, [&sender.key, &receiver.key], packet, &mut self.pool);
    }

    /// Sends a batch's parcels to their shards, in one message for each.
    pub fn flush(&mut self) {
        let mut batches: Vec<(usize, Vec<Parcel>)> = Vec::new();
        let mut parcels = std::mem::take(&mut self.delayed);
        parcels.append(&mut self.outbox.parcels);
        for parcel in parcels {
            // Once one waits for a move, a later one must not find the move over and overtake it.
            let is_behind = self.delayed.iter().any(|earlier| earlier.to == parcel.to);
            let Some(shard) = self.derp.places.shard_of(parcel.to).filter(|_| !is_behind) else {
                self.delay(parcel);
                continue;
            };
            match batches.iter_mut().find(|(its, _)| *its == shard) {
                Some((_, batch)) => batch.push(parcel),
                None => batches.push((shard, vec![parcel])),
            }
        }
        for (shard, batch) in batches {
            self.send(shard, batch);
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.outbox.parcels.is_empty() && self.delayed.is_empty()
    }

    fn delay(&mut self, parcel: Parcel) {
        if self.delayed.len() < DELAYED_PARCELS { self.delayed.push(parcel) } else { self.lose(parcel) }
    }

    fn send(&mut self, shard: usize, batch: Vec<Parcel>) {
        let handle = &self.derp.shards[shard];
        let bytes: usize = batch.iter().map(Parcel::bytes).sum();
        let refused = match handle.bridged_bytes.clone().try_acquire_many_owned(bytes as u32) {
            Ok(share) => match handle
                .inbox
                .try_send(Message::Batch(batch, Some(share)))
                .map_err(TrySendError::into_inner)
            {
                Err(Message::Batch(batch, _)) => batch,
                _ => return,
            },
            Err(_) => batch,
        };
        for parcel in refused {
            self.lose(parcel);
        }
    }

    fn lose(&mut self, parcel: Parcel) {
        self.derp.shards[self.shard].counters.discards.add(Discard::QueueFull, parcel.load, false);
        self.pool.give(parcel.frames);
    }
}
