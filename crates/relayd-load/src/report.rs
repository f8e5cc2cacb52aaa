use std::time::Duration;

use hdrhistogram::Histogram;

/// What a run saw. The probe's packets count only in `probe`, `corrupt` and `reordered`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Report {
    /// The workload's duration, or the time to the last delivery if that is longer.
    pub elapsed: Duration,
    pub sent: u64,
    /// Packets that arrived intact and in order.
    pub packets: u64,
    /// Their payload bytes.
    pub bytes: u64,
    /// Packets that arrived changed, or at the wrong client.
    pub corrupt: u64,
    /// Packets that arrived twice, or after a later one.
    pub reordered: u64,
    /// From sender to receiver, the generator's own queues included. `None` if nothing arrived.
    pub delay: Option<Delays>,
    pub probe: Option<Delays>,
}

impl Report {
    /// Packets that did not arrive intact and in order.
    pub fn lost(&self) -> u64 {
        self.sent.saturating_sub(self.packets)
    }

    /// Their share of those sent, from 0 to 1.
    pub fn loss(&self) -> f64 {
        self.lost() as f64 / self.sent.max(1) as f64
    }

    pub fn gigabits(&self) -> f64 {
        self.bytes as f64 * 8e-9
    }
}

/// Percentiles, to within 1%.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Delays {
    pub p50: Duration,
    pub p90: Duration,
    pub p99: Duration,
    pub max: Duration,
}

impl Delays {
    pub(crate) fn of(nanoseconds: &Histogram<u64>) -> Option<Self> {
        let at = |quantile| Duration::from_nanos(nanoseconds.value_at_quantile(quantile));
        (!nanoseconds.is_empty()).then(|| Self { p50: at(0.5), p90: at(0.9), p99: at(0.99), max: at(1.0) })
    }
}
