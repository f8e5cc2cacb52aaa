//! Finds a relay through which a peer answers over DERP, and notices when it no longer does.

use std::time::Duration;

use relayd_common::Moment;

use super::local::{Local, Relays};

/// How long the peer may be silent before it is greeted, and the pause between greetings.
const QUIET: Duration = Duration::from_secs(1);
const GREET_AGAIN: Duration = Duration::from_millis(500);
/// How long a word from the peer keeps a relay in use.
const TRUSTED: Duration = Duration::from_millis(2500);

#[derive(Default)]
pub(super) struct Meeting {
    /// The relay in use, and when the peer was last heard there.
    heard: Option<(usize, Moment)>,
    /// When the first and the last of the greetings were sent that have had no answer.
    greeted: Option<[Moment; 2]>,
}

impl Meeting {
    pub fn relay(&self) -> Option<usize> {
        self.heard.map(|(relay, _)| relay)
    }

    fn trusted(&self, local: &Local, now: Moment) -> Option<usize> {
        let (relay, at) = self.heard?;
        (now.since(at) < TRUSTED && local.login(relay).is_some()).then_some(relay)
    }

    /// Where a packet goes. In doubt that is everywhere, so the first answer also finds the nearest relay.
    pub fn relays(&self, local: &Local, now: Moment) -> Relays {
        self.trusted(local, now).map_or_else(|| local.every_relay(), Relays::one)
    }

    pub fn on_heard(&mut self, relay: usize, local: &Local, now: Moment) {
        if self.trusted(local, now).is_none_or(|trusted| trusted == relay) {
            (self.heard, self.greeted) = (Some((relay, now)), None);
        }
    }

    /// Says whether to greet the peer now.
    pub fn greets(&mut self, now: Moment) -> bool {
        let is_due = self.heard.is_none_or(|(_, at)| now.since(at) >= QUIET)
            && self.greeted.is_none_or(|[_, last]| now.since(last) >= GREET_AGAIN);
        if is_due {
            self.greeted = Some([self.greeted.map_or(now, |[first, _]| first), now]);
        }
        is_due
    }

    pub fn is_unanswered(&self, now: Moment) -> bool {
        self.greeted.is_some_and(|[first, _]| now.since(first) >= TRUSTED)
    }
}
