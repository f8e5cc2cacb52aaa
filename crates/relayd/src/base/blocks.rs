//! Who is kept out whatever admission says: for good by the options, or for a time by a kick.

use std::collections::BTreeSet;

use parking_lot::RwLock;
use relayd_common::Moment;
use relayd_common::limits::admission::KICKS;
use relayd_sessions::{Selector, Who};
use relayd_wire::status::Block;

use crate::NodeKey;

#[derive(Default)]
pub(crate) struct Blocks(RwLock<Lists>);

#[derive(Default)]
struct Lists {
    configured: Vec<Selector>,
    kicks: Vec<Kick>,
}

struct Kick {
    selector: Selector,
    /// Those that it found here, so that a new name does not lift it.
    keys: BTreeSet<NodeKey>,
    until: Moment,
}

impl Blocks {
    pub fn configure(&self, blocked: Vec<Selector>) {
        self.0.write().configured = blocked;
    }

    /// Replaces any earlier kick of the same selector, and takes over its keys. False if there are too many.
    pub fn kick(&self, selector: Selector, mut keys: BTreeSet<NodeKey>, until: Moment, now: Moment) -> bool {
        let kicks = &mut self.0.write().kicks;
        kicks.retain(|kick| now < kick.until);
        keys.extend(kicks.extract_if(.., |kick| kick.selector == selector).flat_map(|kick| kick.keys));
        let has_room = kicks.len() < KICKS;
        if has_room && now < until {
            kicks.push(Kick { selector, keys, until });
        }
        has_room
    }

    /// What to tell the machine, if it is kept out.
    pub fn refusal(&self, who: &Who, now: Moment) -> Option<String> {
        let Lists { configured, kicks } = &*self.0.read();
        if configured.iter().any(|selector| selector.matches(who)) {
            return Some("this relay's operator has blocked this machine.".into());
        }
        let applies = |kick: &&Kick| {
            now < kick.until
                && (kick.selector.matches(who) || who.key.is_some_and(|key| kick.keys.contains(&key)))
        };
        let minutes =
            kicks.iter().filter(applies).map(|kick| kick.until).max()?.since(now).as_secs() / 60 + 1;
        Some(format!("this relay's operator has blocked this machine for the next {minutes} min."))
    }

    pub fn list(&self, now: Moment) -> Vec<Block> {
        let Lists { configured, kicks } = &*self.0.read();
        let kicks = kicks.iter().filter(|kick| now < kick.until);
        let kicks = kicks.map(|kick| (&kick.selector, Some(kick.until.since(now).as_secs())));
        let all = configured.iter().map(|selector| (selector, None)).chain(kicks);
        all.map(|(selector, seconds_left)| Block { who: selector.to_string(), seconds_left }).collect()
    }
}
