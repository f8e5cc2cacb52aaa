use std::time::Instant;

use relayd_common::Moment;

/// Turns the monotonic clock into [`Moment`]s.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> Moment {
        let elapsed = self.0.elapsed();
        let micros = elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros());
        Moment::from_micros(Moment::BOOT.as_micros() + micros)
    }

    pub fn instant(self, moment: Moment) -> tokio::time::Instant {
        (self.0 + moment.since(Moment::BOOT)).into()
    }
}
