use relayd_common::Moment;
use relayd_common::limits::wireguard::{EAGER_RETRIES, FAN_OUT_PAUSE, RETRY_WINDOW};

/// One address's run of initiations for one member. With a keep-alive set, WireGuard calls an absent peer for ever.
#[derive(Default)]
pub(super) struct Attempt {
    last: Option<Moment>,
    fan_outs: u32,
    next_fan_out: Moment,
}

impl Attempt {
    pub fn is_current(&self, now: Moment) -> bool {
        self.last.is_some_and(|last| now.since(last) < RETRY_WINDOW)
    }

    /// Notes an initiation, and says whether it is a retry.
    pub fn note(&mut self, now: Moment) -> bool {
        let is_retry = self.is_current(now);
        if !is_retry {
            self.succeed();
        }
        self.last = Some(now);
        is_retry
    }

    /// Whether this one may be copied to the group. A member that comes back calls by itself, so it loses nothing.
    pub fn may_fan_out(&mut self, now: Moment) -> bool {
        if now < self.next_fan_out {
            return false;
        }
        self.fan_outs = self.fan_outs.saturating_add(1);
        if let Some(doublings) = self.fan_outs.checked_sub(EAGER_RETRIES) {
            let [first, longest] = FAN_OUT_PAUSE;
            self.next_fan_out = now + (first * (1 << doublings.min(8))).min(longest);
        }
        true
    }

    pub fn succeed(&mut self) {
        self.fan_outs = 0;
        self.next_fan_out = Moment::START;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_hour_of_retries_is_copied_about_once_a_minute() {
        let mut attempt = Attempt::default();
        let is_copied = |second: &u64| {
            let now = Moment::from_micros(second * 1_000_000);
            attempt.note(now);
            attempt.may_fan_out(now)
        };
        let copied: Vec<_> = (0..3600).step_by(5).filter(is_copied).collect();
        assert_eq!(copied[..10], [0, 5, 10, 15, 20, 25, 35, 55, 95, 155]);
        assert_eq!(copied.len(), 67);
    }
}
