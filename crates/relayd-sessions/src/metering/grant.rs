use super::tokens::{ByteRate, UNLIMITED};

/// What one key may do until the next tick.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grant {
    pub key_rate: Option<ByteRate>,
    pub share: f64,
    pub over_quota: bool,
}

impl Default for Grant {
    fn default() -> Self {
        Self { key_rate: None, share: UNLIMITED, over_quota: false }
    }
}

impl Grant {
    /// The key's own rate, its share, and the part of them that is kept for datagrams.
    pub fn rates(self) -> (ByteRate, ByteRate, ByteRate) {
        let own = self.key_rate.unwrap_or(ByteRate::of_share(UNLIMITED));
        let share = ByteRate::of_share(self.share);
        (
            own,
            share,
            ByteRate { rate: own.rate.min(share.rate) / 2.0, burst: own.burst.min(share.burst) / 2.0 },
        )
    }
}
