use relayd_common::limits::metering::{SHARED_BURST, SHARED_DEBT, SHARED_FLOOR};

use super::tokens::UNLIMITED;

/// One rate that many keys share.
///
/// Shares rest on the last tick's demands, which are a guess at the next. What the guess gave away too
/// much or too little is kept as a balance and corrects the next shares, so the rate holds over time.
#[derive(Debug, Default)]
pub(super) struct SharedRate {
    balance: f64,
    drawn: f64,
    demands: Vec<f64>,
}

impl SharedRate {
    /// Notes the bytes that a key drew in this tick, and the rate that it could use.
    pub fn note(&mut self, drawn: f64, demand: f64) {
        self.drawn += drawn;
        self.demands.push(demand);
    }

    /// Ends a tick. Returns the rate that any one key may have in the next.
    pub fn divide(&mut self, rate: Option<u64>, seconds: f64) -> f64 {
        let drawn = std::mem::take(&mut self.drawn);
        let mut demands = std::mem::take(&mut self.demands);
        let Some(rate) = rate.map(|rate| rate as f64) else {
            self.balance = 0.0;
            return UNLIMITED;
        };
        let burst = SHARED_BURST.as_secs_f64();
        let debt = SHARED_DEBT.as_secs_f64();
        self.balance = (self.balance + rate * seconds - drawn).clamp(-rate * debt, rate * burst);
        fair_level((rate + self.balance / burst).max(rate * SHARED_FLOOR), &mut demands).min(UNLIMITED)
    }
}

/// Max-min fairness: small demands are met in full, and the others get equal parts of what is left.
pub(super) fn fair_level(capacity: f64, demands: &mut [f64]) -> f64 {
    demands.sort_unstable_by(f64::total_cmp);
    let mut left = capacity;
    let mut level = capacity;
    for (met, &demand) in demands.iter().enumerate() {
        level = left / (demands.len() - met) as f64;
        if demand >= level {
            break;
        }
        left -= demand;
    }
    level
}
