//! What the ledger gives to a fleet's database, and how it takes up what it hears from there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use relayd_fleet::{SharedKick, Totals, UsageRecord};
use relayd_sessions::Table;
use relayd_sessions::ledger::Usage;
use relayd_sessions::metering::Rules;

use super::blocks::Kick;
use super::database::json;
use super::shared::{Stored, enter};
use super::time::Now;
use super::{Ledger, rows};

/// Rows that one page looks at, which is how long others wait for the database.
const PAGE_ROWS: usize = 2000;
/// Two readings of one kick's end differ by less.
const SAME_END: Duration = Duration::from_secs(10);

/// The rules' sums by selector, for those with a quota.
fn quota_sums(rules: &Rules, sums: &[u64]) -> BTreeMap<String, u64> {
    let groups = rules.groups.iter().zip(sums).filter(|((_, rules), _)| rules.quota.is_some());
    groups.map(|((selector, _), &bytes)| (selector.to_string(), bytes)).collect()
}

impl Ledger {
    /// Puts in force what the fleet last said, and returns this ledger's ID and whether that is new. Waits for the disk.
    pub fn join_fleet(&self, now: Now) -> (String, bool) {
        let mut shared = self.shared.lock();
        let is_new = shared.stored.id.is_none();
        shared.is_unsaved |= is_new;
        let id = shared.stored.id.get_or_insert_with(|| hex::encode(rand::random::<[u8; 16]>())).clone();
        let Stored { elsewhere, blocks, .. } = shared.stored.clone();
        drop(shared);
        self.blocks.set_elsewhere(blocks.iter().filter_map(|text| text.parse().ok()).collect());
        self.set_elsewhere(elsewhere, now);
        self.save(now);
        (id, is_new)
    }

    /// This relay's part of the month's sums.
    pub fn own_totals(&self, now: Now) -> Totals {
        let sums = self.collect(now);
        let Usage { month, rules, relay, tenants, groups } = &sums.usage;
        let mut own = Usage {
            month: *month,
            rules: rules.clone(),
            relay: *relay,
            tenants: tenants.clone(),
            groups: groups.clone(),
        };
        enter(&mut own, &sums.elsewhere, u64::saturating_sub);
        drop(sums);
        let mut groups = quota_sums(&own.rules, &own.groups);
        let rules =
            hex::encode(&digest(&SHA256, json(&Vec::from_iter(groups.keys())).as_bytes()).as_ref()[..16]);
        groups.retain(|_, bytes| *bytes > 0);
        let tenants = own
            .tenants
            .iter()
            .filter(|&(_, &bytes)| bytes > 0)
            .map(|(name, &bytes)| (name.to_string(), bytes))
            .collect();
        Totals { month: own.month.to_string(), relay: own.relay, tenants, groups, rules }
    }

    /// Adds another relay's rows up by this one's rules.
    pub fn add_by_rules(&self, records: impl Iterator<Item = UsageRecord>, sums: &mut BTreeMap<String, u64>) {
        let rules = self.sums.lock().usage.rules.clone();
        let mut by_place = vec![0u64; rules.groups.len()];
        for UsageRecord { columns: [_, who @ .., _], bytes } in records {
            for place in rules.groups.matching(&rows::who(who.each_ref().map(String::as_str))) {
                by_place[place] = by_place[place].saturating_add(bytes.max(0) as u64);
            }
        }
        for (selector, bytes) in quota_sums(&rules, &by_place) {
            let sum = sums.entry(selector).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }

    /// Says whether that changes anything.
    pub fn set_elsewhere(&self, totals: Totals, now: Now) -> bool {
        let mut sums = self.collect(now);
        if sums.elsewhere == totals {
            return false;
        }
        let before = std::mem::replace(&mut sums.elsewhere, totals.clone());
        enter(&mut sums.usage, &before, u64::saturating_sub);
        enter(&mut sums.usage, &totals, u64::saturating_add);
        let mut shared = self.shared.lock();
        (shared.stored.elsewhere, shared.is_unsaved) = (totals, true);
        true
    }

    /// The kicks and lifts that were made here and that the database lacks, each with the stamp for [`Self::note_shared`].
    pub fn unshared_kicks(&self, now: Now) -> Vec<(SharedKick, i64)> {
        let _alone = self.kicking.lock();
        let unshared = self.shared.lock().stored.unshared.clone();
        let mut kicks = if unshared.is_empty() { BTreeMap::new() } else { self.kicks_to_share(now) };
        let share = |(selector, (who, made)): (String, (String, i64))| {
            let lift = || SharedKick {
                selector: selector.clone(),
                who,
                keys: "[]".into(),
                left: Duration::ZERO,
                age: None,
            };
            let age = Some(Duration::from_millis((self.epoch.stamp(now.moment).0 - made).max(0) as u64));
            (SharedKick { age, ..kicks.remove(&selector).unwrap_or_else(lift) }, made)
        };
        unshared.into_iter().map(share).collect()
    }

    /// Those in force, by selector.
    pub fn kicks_to_share(&self, now: Now) -> BTreeMap<String, SharedKick> {
        let share = |kick: Arc<Kick>| {
            let (selector, left) = (kick.selector.to_string(), kick.until.since(now.moment));
            (
                selector.clone(),
                SharedKick { selector, who: kick.who.clone(), keys: json(&kick.keys), left, age: None },
            )
        };
        self.blocks.kicks().into_iter().filter(|kick| now.moment < kick.until).map(share).collect()
    }

    /// Unless it has been made anew since.
    pub fn note_shared(&self, selector: &str, stamp: i64) {
        let mut shared = self.shared.lock();
        if shared.stored.unshared.get(selector).is_some_and(|&(_, made)| made == stamp) {
            shared.stored.unshared.remove(selector);
            shared.is_unsaved = true;
        }
    }

    /// Makes the kicks and blocks the fleet's, but for what that has yet to hear of. Says whether any changed. Waits for the disk.
    pub fn follow_fleet(&self, kicks: Vec<SharedKick>, blocks: Vec<String>, table: &Table, now: Now) -> bool {
        let _alone = self.kicking.lock();
        let blocks = BTreeSet::from_iter(blocks);
        let mut shared = self.shared.lock();
        let has_new_blocks = shared.stored.blocks != blocks;
        if has_new_blocks {
            self.blocks.set_elsewhere(blocks.iter().filter_map(|text| text.parse().ok()).collect());
            (shared.stored.blocks, shared.is_unsaved) = (blocks, true);
        }
        let unshared = shared.stored.unshared.clone();
        drop(shared);

        let mut own: BTreeMap<_, _> =
            self.blocks.kicks().into_iter().map(|kick| (kick.selector.to_string(), kick)).collect();
        let mut changes = Vec::new();
        for SharedKick { selector, who, keys, left, .. } in kicks {
            let is_known = own
                .remove(&selector)
                .is_some_and(|own| own.until.since(now.moment).abs_diff(left) < SAME_END);
            if let Some(selector) =
                who.parse().ok().filter(|_| !is_known && !unshared.contains_key(&selector))
            {
                changes.push(Kick {
                    who,
                    selector,
                    keys: serde_json::from_str(&keys).unwrap_or_default(),
                    until: now.moment + left,
                });
            }
        }
        let lifted = own.into_iter().filter(|(selector, _)| !unshared.contains_key(selector));
        // Lifts go first, to make room.
        changes.splice(..0, lifted.map(|(_, kick)| Kick { until: now.moment, ..Kick::clone(&kick) }));
        let has_changed = has_new_blocks || !changes.is_empty();
        for kick in changes {
            tracing::info!(who = %kick.selector, seconds = kick.until.since(now.moment).as_secs(), "the fleet has kicked");
            self.put_kick(kick, table, now);
        }
        has_changed
    }

    /// Saves, and returns a stamp from which on rows have changed after this. Waits for the disk.
    pub fn mark(&self, now: Now) -> i64 {
        self.save(now);
        let _no_save_under_way = self.database.lock();
        self.shared.lock().next_stamp
    }

    /// A page of the rows that have changed from `stamp` on, and where the next starts. Waits for the disk.
    pub fn changed_rows(
        &self,
        stamp: i64,
        after: &[String; 9],
    ) -> Result<(Vec<UsageRecord>, Option<[String; 9]>), String> {
        self.database.lock().read(|db| rows::changed(db, stamp, after, PAGE_ROWS))
    }
}
