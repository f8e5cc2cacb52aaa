use std::num::NonZeroU64;

/// Where a DERP connection lives: a shard, a slot there, and a generation that tells it from the slot's
/// earlier holders. It fits one atomic word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route(NonZeroU64);

impl Route {
    /// Slots on one shard.
    pub const SLOTS: usize = 1 << 22;
    const UPLINK: u64 = 1 << 62;
    const NOWHERE: usize = Self::SLOTS - 1;
    const PRESENT: NonZeroU64 = NonZeroU64::new(1 << 63).unwrap();

    pub fn new(shard: u8, slot: usize, generation: u32) -> Self {
        let place = ((slot % Self::SLOTS) as u64) << 8 | u64::from(shard);
        Self(Self::PRESENT | place << 32 | u64::from(generation))
    }

    /// The same place, holding a connection to another server of the region.
    pub fn as_uplink(self) -> Self {
        Self(self.0 | Self::UPLINK)
    }

    #[inline]
    pub fn is_uplink(self) -> bool {
        self.0.get() & Self::UPLINK != 0
    }

    /// A pseudo-route for a sender on another server, by which queues tell such senders apart. It names no
    /// connection, so backpressure on one of them never pauses the mesh connection that they share.
    #[inline]
    pub fn of_remote(hash: u32) -> Self {
        Self::new(0, Self::NOWHERE, hash)
    }

    #[inline]
    pub fn leads_nowhere(self) -> bool {
        self.slot() == Self::NOWHERE
    }

    #[inline]
    pub fn shard(self) -> usize {
        usize::from((self.0.get() >> 32) as u8)
    }

    #[inline]
    pub fn slot(self) -> usize {
        (self.0.get() >> 40) as usize % Self::SLOTS
    }

    #[inline]
    pub fn generation(self) -> u32 {
        self.0.get() as u32
    }

    pub(crate) fn pack(route: Option<Self>) -> u64 {
        route.map_or(0, |route| route.0.get())
    }

    #[inline]
    pub(crate) fn unpack(word: u64) -> Option<Self> {
        NonZeroU64::new(word).map(Self)
    }
}
