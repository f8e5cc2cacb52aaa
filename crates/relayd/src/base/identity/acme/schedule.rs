//! When to ask the authority next.

use std::ops::Range;
use std::time::Duration;

use relayd_common::limits::certificate::{
    ACME_OUTAGE_PAUSE, ACME_OUTAGE_PAUSE_MAX, ACME_REFUSAL_PAUSE, ACME_REFUSAL_PAUSE_MAX,
};

/// Why a try gave no certificate.
#[derive(Debug)]
pub(super) enum Setback {
    /// The authority did not answer, so asking again costs nothing.
    Outage(String),
    /// It counts against the authority's rate limits.
    Refusal(String),
}

#[derive(Default)]
pub(super) struct Backoff {
    outages: u32,
    refusals: u32,
}

impl Backoff {
    pub fn after(&mut self, setback: &Setback) -> Duration {
        let (count, first, longest) = match setback {
            Setback::Outage(_) => (&mut self.outages, ACME_OUTAGE_PAUSE, ACME_OUTAGE_PAUSE_MAX),
            Setback::Refusal(_) => (&mut self.refusals, ACME_REFUSAL_PAUSE, ACME_REFUSAL_PAUSE_MAX),
        };
        let pause = first.saturating_mul(2u32.saturating_pow(*count)).min(longest);
        *count = count.saturating_add(1);
        pause
    }
}

/// The time until a third of a certificate's life is left. The arguments are Unix seconds.
pub(super) fn until_renewal(valid: &Range<i64>, now: i64) -> Duration {
    Duration::from_secs((valid.end - now).try_into().unwrap_or(0)).saturating_sub(third_of(valid))
}

/// Also the least time between two certificates, so that a wrong clock cannot order them in a loop.
pub(super) fn third_of(valid: &Range<i64>) -> Duration {
    Duration::from_secs(((valid.end - valid.start) / 3).max(1).unsigned_abs())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_is_due_with_a_third_left() {
        let waits = [0, 59, 60, 1000].map(|now| until_renewal(&(0..90), now).as_secs());
        assert_eq!(waits, [60, 1, 0, 0]);
    }

    #[test]
    fn pauses_double_up_to_a_bound_and_outages_do_not_reset_refusals() {
        let (outage, refusal) = (Setback::Outage(String::new()), Setback::Refusal(String::new()));
        let mut backoff = Backoff::default();
        let pauses = [&outage, &refusal, &outage, &refusal].map(|setback| backoff.after(setback).as_secs());
        assert_eq!(pauses, [2, 300, 4, 600]);
        assert_eq!((0..100).map(|_| backoff.after(&outage)).max(), Some(ACME_OUTAGE_PAUSE_MAX));
        assert_eq!(backoff.after(&outage), ACME_OUTAGE_PAUSE_MAX);
    }
}
