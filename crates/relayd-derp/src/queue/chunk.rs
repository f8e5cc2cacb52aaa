use relayd_common::limits::derp::QUEUE_AGE;
use relayd_common::{Moment, Pool};

use crate::{Discard, Discards, PacketCount, Parcel};

/// Whole frames in one buffer, which are written or dropped together.
#[derive(Debug, Default)]
pub(super) struct Chunk {
    pub frames: Vec<u8>,
    pub load: PacketCount,
    pub since: Moment,
}

impl Chunk {
    #[inline]
    pub fn absorb(&mut self, parcel: Parcel, pool: &mut Pool, now: Moment) {
        if self.frames.is_empty() {
            *self = Self { frames: parcel.frames, load: parcel.load, since: now };
        } else {
            pool.grow(&mut self.frames, parcel.frames.len());
            self.frames.extend_from_slice(&parcel.frames);
            self.load += parcel.load;
            pool.give(parcel.frames);
        }
    }

    pub fn is_stale(&self, now: Moment) -> bool {
        now.since(self.since) > QUEUE_AGE
    }

    pub fn discard_disco(self, reason: Discard, pool: &mut Pool, discards: &Discards) {
        discards.disco.add(reason, self.load.packets.into());
        self.discard(reason, pool, discards);
    }

    pub fn discard(self, reason: Discard, pool: &mut Pool, discards: &Discards) {
        discards.add(reason, self.load.packets.into());
        pool.give(self.frames);
    }
}
