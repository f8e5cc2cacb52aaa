//! What the ledger keeps of a fleet, so that an outage and a restart lose nothing: what it last heard, and what it has yet to tell.

use std::collections::{BTreeMap, BTreeSet};

use relayd_common::limits::admission::KICKS;
use relayd_fleet::Totals;
use relayd_sessions::Selector;
use relayd_sessions::ledger::Usage;
use serde::{Deserialize, Serialize};

use super::database::{self, Database};
use super::time::Stamp;

/// Among the relay's single values.
pub(super) const NAME: &str = "fleet";

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct Stored {
    /// Names this ledger's rows in the shared database. It is made when that is first used.
    pub id: Option<String>,
    /// By selector, the kicks and lifts that were made here and that the database lacks: as written, and when.
    pub unshared: BTreeMap<String, (String, i64)>,
    pub elsewhere: Totals,
    pub blocks: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Shared {
    pub stored: Stored,
    pub is_unsaved: bool,
    /// Every later change of a row has this stamp or a higher one.
    pub next_stamp: i64,
}

impl Shared {
    pub fn load(database: &mut Database, now: Stamp) -> Self {
        let stored = database.read(|db| database::get(db, NAME)).ok().flatten().unwrap_or_default();
        Self { stored, is_unsaved: false, next_stamp: now.0 }
    }

    /// A relay that has never shared offers all its kicks when it joins.
    pub fn note_kick(&mut self, selector: &Selector, who: &str, now: Stamp) {
        let unshared = &mut self.stored.unshared;
        if self.stored.id.is_some() {
            unshared.insert(selector.to_string(), (who.into(), now.0));
            let oldest =
                unshared.iter().min_by_key(|(_, (_, made))| *made).map(|(selector, _)| selector.clone());
            oldest.filter(|_| unshared.len() > 4 * KICKS).map(|oldest| unshared.remove(&oldest));
            self.is_unsaved = true;
        }
    }

    /// The stamp for the rows of a save, and what else it must store.
    pub fn begin_save(&mut self, now: Stamp) -> (Stamp, Option<Stored>) {
        let stamp = now.0.max(self.next_stamp);
        self.next_stamp = stamp + 1;
        (Stamp(stamp), std::mem::take(&mut self.is_unsaved).then(|| self.stored.clone()))
    }
}

/// Applies `operation` to each sum of `usage` and its like in `totals`.
pub(super) fn enter(usage: &mut Usage, totals: &Totals, operation: fn(u64, u64) -> u64) {
    if totals.month != usage.month.to_string() {
        return;
    }
    usage.relay = operation(usage.relay, totals.relay);
    for (tenant, &bytes) in &totals.tenants {
        let sum = usage.tenants.entry(tenant.as_str().into()).or_default();
        *sum = operation(*sum, bytes);
    }
    for ((selector, _), sum) in usage.rules.groups.iter().zip(&mut usage.groups) {
        *sum = operation(*sum, totals.groups.get(&selector.to_string()).copied().unwrap_or(0));
    }
}
