//! Who is kept out whatever admission says: for good by the options, or for a time by a kick.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::RwLock;
use relayd_common::Moment;
use relayd_common::limits::admission::KICKS;
use relayd_sessions::{RuleIndex, Selector, Who};
use relayd_wire::status::Block;
use rusqlite::{Connection, Row};

use super::database::json;
use super::time::{Epoch, Stamp};
use crate::NodeKey;

#[derive(Default)]
pub(crate) struct Blocks(RwLock<Lists>);

#[derive(Default)]
struct Lists {
    configured: Vec<Selector>,
    /// By the options of the fleet's other relays.
    elsewhere: Vec<Selector>,
    kicks: Vec<Arc<Kick>>,
    /// All, each with its end if it has one.
    index: RuleIndex<Option<Moment>>,
}

/// A key, and its tenant. Any control server can list any key, so a key alone could be another tenant's.
pub(super) type Kicked = BTreeSet<(Option<String>, NodeKey)>;

#[derive(Clone)]
pub(super) struct Kick {
    /// As the operator wrote it.
    pub who: String,
    pub selector: Selector,
    /// Those that it found, so that a new name or address does not lift it.
    pub keys: Kicked,
    pub until: Moment,
}

impl Blocks {
    fn change<T>(&self, act: impl FnOnce(&mut Lists) -> T) -> T {
        let lists = &mut *self.0.write();
        let outcome = act(lists);
        let mut rules = Vec::from_iter(
            lists.configured.iter().chain(&lists.elsewhere).map(|selector| (selector.clone(), None)),
        );
        for kick in &lists.kicks {
            let keys = kick.keys.iter().map(|(tenant, key)| Selector::of_key(tenant.as_deref(), *key));
            rules.extend(keys.chain([kick.selector.clone()]).map(|selector| (selector, Some(kick.until))));
        }
        lists.index = rules.into_iter().collect();
        outcome
    }

    pub(super) fn configure(&self, blocked: Vec<Selector>) {
        self.change(|lists| lists.configured = blocked);
    }

    pub(super) fn set_elsewhere(&self, blocked: Vec<Selector>) {
        self.change(|lists| lists.elsewhere = blocked);
    }

    pub fn configured(&self) -> Vec<String> {
        self.0.read().configured.iter().map(Selector::to_string).collect()
    }

    pub(super) fn kicks(&self) -> Vec<Arc<Kick>> {
        self.0.read().kicks.clone()
    }

    /// Whether a kick has found this key, in any tenant.
    pub fn has_found(&self, key: &NodeKey, now: Moment) -> bool {
        self.0
            .read()
            .kicks
            .iter()
            .any(|kick| now < kick.until && kick.keys.iter().any(|(_, found)| found == key))
    }

    /// Replaces any earlier kick of the same selector, and takes over its keys. False if there are too many.
    pub(super) fn kick(&self, mut kick: Kick, now: Moment) -> bool {
        self.change(|Lists { kicks, .. }| {
            kicks.retain(|earlier| now < earlier.until);
            for earlier in kicks.extract_if(.., |earlier| earlier.selector == kick.selector) {
                kick.keys.extend(earlier.keys.iter().cloned());
            }
            let has_room = kicks.len() < KICKS;
            kicks.extend((has_room && now < kick.until).then(|| Arc::new(kick)));
            has_room
        })
    }

    /// Forgets the kicks that are over, and says whether there were any.
    pub fn expire(&self, now: Moment) -> bool {
        let has_ended = self.0.read().kicks.iter().any(|kick| now >= kick.until);
        if has_ended {
            self.change(|lists| lists.kicks.retain(|kick| now < kick.until));
        }
        has_ended
    }

    pub fn is_empty(&self) -> bool {
        self.0.read().index.is_empty()
    }

    /// What to tell the machine, if it is kept out.
    pub fn refusal(&self, who: &Who, now: Moment) -> Option<String> {
        let index = &self.0.read().index;
        let ends: Option<Vec<_>> = index.matching(who).into_iter().map(|place| index[place].1).collect();
        let Some(ends) = ends else { return Some("this relay's operator has blocked this machine.".into()) };
        let minutes = ends.into_iter().max().filter(|&end| now < end)?.since(now).as_secs() / 60 + 1;
        Some(format!("this relay's operator has blocked this machine for the next {minutes} min."))
    }

    pub fn list(&self, now: Moment) -> Vec<Block> {
        let Lists { configured, elsewhere, kicks, .. } = &*self.0.read();
        let kicks = kicks.iter().filter(|kick| now < kick.until);
        let kicks = kicks.map(|kick| (&kick.selector, Some(kick.until.since(now).as_secs())));
        let elsewhere = elsewhere.iter().filter(|selector| !configured.contains(selector));
        let all = configured.iter().chain(elsewhere).map(|selector| (selector, None)).chain(kicks);
        all.map(|(selector, seconds_left)| Block { who: selector.to_string(), seconds_left }).collect()
    }

    pub(super) fn save(&self, db: &Connection, epoch: Epoch) -> rusqlite::Result<()> {
        db.execute("DELETE FROM kicks", [])?;
        for kick in self.kicks() {
            db.execute(
                "INSERT INTO kicks VALUES (?, ?, ?)",
                (&kick.who, json(&kick.keys), epoch.stamp(kick.until).0),
            )?;
        }
        Ok(())
    }

    pub(super) fn load(&self, db: &Connection, epoch: Epoch) -> rusqlite::Result<()> {
        let kick = |row: &Row<'_>| {
            let who: String = row.get(0).ok()?;
            let keys = serde_json::from_str(&row.get::<_, String>(1).ok()?).ok()?;
            let until = epoch.moment(Stamp(row.get(2).ok()?));
            Some(Arc::new(Kick { selector: who.parse().ok()?, who, keys, until }))
        };
        let mut select = db.prepare("SELECT who, keys, until FROM kicks")?;
        let kicks = select
            .query_map([], |row| Ok(kick(row)))?
            .filter_map(Result::transpose)
            .collect::<Result<_, _>>()?;
        self.change(|lists| lists.kicks = kicks);
        Ok(())
    }
}
