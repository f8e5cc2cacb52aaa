//! Time as the ledger keeps it: it goes on across restarts, and takes no notice when the wall clock is set.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use relayd_common::Moment;
use relayd_sessions::ledger::Month;
use serde::{Deserialize, Serialize};
use time::UtcDateTime;

/// A clock that shows an earlier year has not been set yet.
const FIRST_YEAR: u16 = 2026;

/// Both of the host's clocks, read together.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Now {
    pub moment: Moment,
    /// Milliseconds since 1970.
    pub wall: i64,
}

impl Now {
    pub fn at(moment: Moment) -> Self {
        Self {
            moment,
            wall: SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as i64,
        }
    }

    /// None while the clock cannot be right.
    pub(super) fn month(self) -> Option<Month> {
        let today = UtcDateTime::from_unix_timestamp(self.wall / 1000).ok()?;
        let year = u16::try_from(today.year()).ok().filter(|&year| year >= FIRST_YEAR)?;
        Some(Month { year, number: today.month().into() })
    }
}

/// A [`Moment`] that means something to the next process. In milliseconds, and in a new ledger since 1970.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Stamp(pub i64);

/// The stamp of this process's [`Moment::START`].
#[derive(Clone, Copy)]
pub(crate) struct Epoch(i64);

impl Epoch {
    pub(super) fn new(stamp: Stamp, moment: Moment) -> Self {
        Self(stamp.0.saturating_sub((moment.as_micros() / 1000) as i64))
    }

    pub fn stamp(self, moment: Moment) -> Stamp {
        Stamp(self.0.saturating_add((moment.as_micros() / 1000) as i64))
    }

    pub fn moment(self, stamp: Stamp) -> Moment {
        Moment::START + Duration::from_millis(stamp.0.saturating_sub(self.0).max(0) as u64)
    }
}

/// Where the ledger's time stood against the wall clock. That gives the next process the time in between.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(super) struct StoredClock {
    pub stamp: Stamp,
    pub wall: i64,
    pub year_and_month: (u16, u8),
}
