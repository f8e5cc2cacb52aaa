use std::sync::Arc;

use relayd_common::{Moment, Reason, Tally, Volume};
use relayd_runtime::udp::{IoDrop, Overflows};
use relayd_sessions::Account;
use relayd_sessions::metering::{Limiter, Refusal};

relayd_common::reasons! {
    pub(super) enum Metered {
        OverRate = "over_rate",
        OverQuota = "over_quota",
    }
}

/// One service's counts on one shard. `R` is its own reasons for a drop.
pub(crate) struct Counters<R> {
    pub forwarded: Volume,
    /// What the relay itself wrote.
    pub replies: Volume,
    pub drops: Tally<R>,
    pub io_drops: Tally<IoDrop>,
    pub(super) metered: Tally<Metered>,
    pub(super) overflows: Overflows,
}

impl<R: Reason> Counters<R> {
    pub(super) fn new() -> Self {
        Self {
            forwarded: Volume::default(),
            replies: Volume::default(),
            drops: Tally::default(),
            io_drops: Tally::default(),
            metered: Tally::default(),
            overflows: Overflows::default(),
        }
    }

    /// Charges a run to its payer if a limit is set, and says whether it may pass.
    #[inline]
    pub fn charge(
        &self,
        limiter: Option<&Limiter>,
        payer: &Arc<Account>,
        run: &[u8],
        segment: usize,
        now: Moment,
    ) -> bool {
        let Some(Err(refusal)) =
            limiter.map(|limiter| limiter.police(payer, run.len() as u64, now, || false))
        else {
            return true;
        };
        let reason = if refusal == Refusal::OverQuota { Metered::OverQuota } else { Metered::OverRate };
        self.metered.add(reason, datagrams(run, segment));
        false
    }
}

#[inline]
pub(crate) fn datagrams(run: &[u8], segment: usize) -> u64 {
    run.len().div_ceil(segment).max(1) as u64
}
