//! The ledger: usage, kicks and flows, in one SQLite database.
//!
//! Memory holds the month's sums and the rows that have changed. A quota is always the sum of the stored rows and of
//! those, so a start, a reload and a new month all do the same thing: [`Ledger::recount`]. No packet waits for any of it.

mod blocks;
mod database;
mod fleet;
mod flows;
mod format_1;
mod rows;
mod shared;
#[cfg(test)]
mod tests;
mod time;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use relayd_common::limits::restart::FLOWS_AGE;
use relayd_common::{Counter, Reason};
use relayd_sessions::ledger::{Bytes, Month, OTHERS, Usage};
use relayd_sessions::metering::Rules;
use relayd_sessions::{Journal, Protocol, RuleIndex, Selector, Table, Who};
use rusqlite::Connection;
use serde::de::DeserializeOwned;

use self::blocks::{Blocks, Kick};
use self::database::Database;
pub(crate) use self::flows::{FlowChanges, FlowRow, RowId, StoredPath, port_name};
use self::format_1::CLOCK_SLACK;
pub(crate) use self::rows::{Listing, who};
use self::shared::Shared;
use self::time::StoredClock;
pub(crate) use self::time::{Epoch, Now, Stamp};
use super::state_dir::StateDir;
use crate::Error;

/// Keys without a name get no further row once the rows divided by this are taken, so that they leave room for machines.
const NAMELESS_PART: usize = 4;

/// How many rows are kept apart. Beyond either, a payer is [folded](Usage::fold).
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub in_a_month: usize,
    pub unsaved: usize,
}

pub(crate) struct Ledger {
    pub blocks: Blocks,
    pub epoch: Epoch,
    pub flow_changes: Arc<FlowChanges>,
    pub save_failures: Counter,
    journal: Journal,
    room: Room,
    /// Locked while the disk is waited for, and before `sums`.
    database: Mutex<Database>,
    sums: Mutex<Sums>,
    /// An earlier process's flows by port, until their services take them.
    earlier_flows: Mutex<HashMap<String, Vec<String>>>,
    has_unsaved_kicks: AtomicBool,
    trouble: Mutex<Trouble>,
    /// The wall clock minus the stamp, as the database has it.
    stored_offset: Mutex<Option<i64>>,
    /// Locked after `database` and `sums`.
    shared: Mutex<Shared>,
    /// Held over a kick, and over taking the fleet's. Locked first.
    kicking: Mutex<()>,
    /// Told of each kick that is made here.
    pub kicked: tokio::sync::Notify,
}

#[derive(Default)]
struct Sums {
    usage: Usage,
    /// The month's rows in the database.
    rows: usize,
    /// What the database lacks, and the groups that each payer is in.
    unsaved: HashMap<(Month, Arc<Who>), (Bytes, Vec<usize>)>,
    /// False if the database could not be read for `usage`.
    is_whole: bool,
    /// The part of `usage` that the other relays of a fleet have carried.
    elsewhere: relayd_fleet::Totals,
}

/// What is wrong with the store.
#[derive(Clone, Default)]
pub(crate) struct Trouble {
    /// Why the last write failed.
    pub unwritable: Option<String>,
    /// The files that were set aside, and are still there.
    pub damaged: Vec<String>,
}

fn by_protocol(bytes: Bytes) -> impl Iterator<Item = (&'static str, u64)> {
    Protocol::ALL.iter().map(|protocol| protocol.label()).zip(bytes)
}

fn add(sums: &mut Bytes, bytes: Bytes) {
    for (sum, bytes) in sums.iter_mut().zip(bytes) {
        *sum = sum.saturating_add(bytes);
    }
}

impl Ledger {
    /// Fails only if another relay has the state directory. [`Self::set_rules`] must follow.
    pub fn open(state: Option<StateDir>, journal: Journal, room: Room, now: Now) -> Result<Self, Error> {
        let mut database = Database::new(state.clone())?;
        let clock = database.read(|db| database::get::<StoredClock>(db, "clock")).ok().flatten();
        let pause = clock.map_or(0, |clock| now.wall.saturating_sub(clock.wall));
        let stamp = clock.map_or(now.wall, |clock| clock.stamp.0.saturating_add(pause.max(0)));
        let (epoch, blocks) = (Epoch::new(Stamp(stamp), now.moment), Blocks::default());
        let loaded = database.read(|db| {
            blocks.load(db, epoch)?;
            journal.restore_held_names(rows::held_names(db)?);
            state.iter().try_for_each(|state| format_1::take_flows(db, state, now))?;
            flows::load(db)
        });
        let mut earlier_flows =
            loaded.inspect_err(|cause| tracing::warn!("cannot read the ledger: {cause}")).unwrap_or_default();
        if !earlier_flows.is_empty()
            && !(-(CLOCK_SLACK.as_millis() as i64)..=FLOWS_AGE.as_millis() as i64).contains(&pause)
        {
            tracing::warn!("starting without the stored flows: by the clock they are stale");
            earlier_flows.clear();
        }
        let (year, number) = clock.map_or((1970, 1), |clock| clock.year_and_month);
        let usage = Usage::new(Month { year, number }, Arc::default());
        let shared = Shared::load(&mut database, Stamp(stamp));
        Ok(Self {
            shared: Mutex::new(shared),
            kicking: Mutex::default(),
            kicked: Default::default(),
            blocks,
            epoch,
            flow_changes: Arc::default(),
            save_failures: Counter::default(),
            journal,
            room,
            database: Mutex::new(database),
            sums: Mutex::new(Sums { usage, ..Sums::default() }),
            earlier_flows: Mutex::new(earlier_flows),
            has_unsaved_kicks: AtomicBool::new(false),
            trouble: Mutex::new(Trouble {
                unwritable: None,
                damaged: state.iter().flat_map(StateDir::names_set_aside).collect(),
            }),
            stored_offset: Mutex::default(),
        })
    }

    /// Enters what has been sent since the last call, and returns the month's sums. It never waits for the disk.
    pub fn usage(&self, now: Now) -> MappedMutexGuard<'_, Usage> {
        MutexGuard::map(self.collect(now), |sums| &mut sums.usage)
    }

    fn collect(&self, now: Now) -> MutexGuard<'_, Sums> {
        let mut sums = self.sums.lock();
        let Sums { usage, rows, unsaved, .. } = &mut *sums;
        let month = now.month().unwrap_or(usage.month);
        for (mut who, bytes) in self.journal.collect() {
            if who.tenant.as_deref().is_some_and(|tenant| usage.counted_as(tenant) != tenant) {
                Arc::make_mut(&mut who).tenant = Some(OTHERS.into());
            }
            let most = self.room.in_a_month / if who.machine.is_some() { 1 } else { NAMELESS_PART };
            let is_full = *rows + unsaved.len() >= most || unsaved.len() >= self.room.unsaved;
            if is_full && !unsaved.contains_key(&(month, who.clone())) {
                who = Arc::new(usage.fold(&who));
            }
            let new = || (Bytes::default(), usage.rules.groups.matching(&who));
            let (sum, groups) = unsaved.entry((month, who.clone())).or_insert_with(new);
            add(sum, bytes);
            if month == usage.month {
                usage.add(&who, groups, bytes.iter().sum());
            }
        }
        sums
    }

    /// Puts limits and blocks in force. What was sent before counts for them. Waits for the disk.
    pub fn set_rules(&self, rules: Rules, blocked: Vec<Selector>, table: &Table, now: Now) {
        let mut database = self.database.lock();
        let selectors = rules.groups.iter().map(|(selector, _)| selector).chain(&blocked);
        self.journal.set_ruled_names(selectors.filter_map(Selector::name).map(String::from).collect());
        self.blocks.configure(blocked);
        self.recount(&mut database, Arc::new(rules), table, now);
    }

    pub fn is_in_another_month(&self, now: Now) -> bool {
        now.month().is_some_and(|month| month != self.sums.lock().usage.month)
    }

    /// Adds up anew if the month has changed, or if that failed before, and says whether it did. Then it waits for the disk.
    pub fn follow_clock(&self, table: &Table, now: Now) -> bool {
        let is_outdated = self.is_in_another_month(now) || !self.sums.lock().is_whole;
        if is_outdated {
            let mut database = self.database.lock();
            let rules = self.sums.lock().usage.rules.clone();
            self.recount(&mut database, rules, table, now);
        }
        is_outdated
    }

    /// Adds the month up anew. A name that a rule goes by is held for each key that has paid under it.
    fn recount(&self, database: &mut Database, rules: Arc<Rules>, table: &Table, now: Now) {
        let month = now.month().unwrap_or(self.sums.lock().usage.month);
        let is_by_payer = !rules.groups.is_empty() || !self.blocks.is_empty();
        let enter = |usage: &mut Usage, who: Who, bytes| {
            let groups = rules.groups.matching(&who);
            usage.add(&who, &groups, bytes);
            self.journal.identify(who);
            groups
        };
        let state = database.state.clone();
        let stored = database.read(|db| {
            state.iter().try_for_each(|state| format_1::take_month(db, state, month))?;
            let mut usage = Usage::new(month, rules.clone());
            let rows = rows::scan(db, month, is_by_payer, |who, bytes| drop(enter(&mut usage, who, bytes)))?;
            Ok((usage, rows))
        });
        let mut sums = self.collect(now);
        sums.is_whole = stored.is_ok();
        (sums.usage, sums.rows) = stored.unwrap_or_else(|cause| {
            self.trouble.lock().unwritable = Some(cause);
            (Usage::new(month, rules.clone()), 0)
        });
        let Sums { usage, unsaved, elsewhere, .. } = &mut *sums;
        shared::enter(usage, elsewhere, u64::saturating_add);
        for ((its_month, who), (bytes, groups)) in unsaved {
            *groups = match *its_month == month {
                true => enter(usage, Who::clone(who), bytes.iter().sum()),
                false => rules.groups.matching(who),
            };
        }
        drop(sums);
        self.stored_offset.lock().take();
        for account in table.payers() {
            account.identify();
        }
    }

    /// A month by machine, at most so many, and every month that is kept. Waits for the disk.
    pub fn list(&self, month: Month, most: usize, now: Now) -> Result<(Listing, BTreeSet<String>), String> {
        let mut database = self.database.lock();
        let sums = self.collect(now);
        let mut months = BTreeSet::from([sums.usage.month]);
        let mut unsaved = Vec::new();
        for ((its_month, who), (bytes, _)) in &sums.unsaved {
            months.insert(*its_month);
            let used = by_protocol(*bytes).filter(|&(_, bytes)| bytes > 0 && *its_month == month);
            unsaved.extend(used.map(|(protocol, bytes)| (who.clone(), protocol, bytes)));
        }
        drop(sums);
        let state = database.state.clone();
        database.read(|db| {
            state.iter().try_for_each(|state| format_1::take_all_months(db, state))?;
            let months = months.iter().map(Month::to_string).chain(rows::months(db)?).collect();
            Ok((Listing::read(db, month, &unsaved, most)?, months))
        })
    }

    /// Keeps out whom `who` names, and returns the names of those that are here, or have sent this month. None if there are too many kicks. Waits for the disk.
    pub fn kick(
        &self,
        who: &str,
        selector: Selector,
        time: Duration,
        table: &Table,
        now: Now,
    ) -> Option<BTreeSet<String>> {
        let _alone = self.kicking.lock();
        let kick = Kick {
            who: who.into(),
            selector: selector.clone(),
            keys: BTreeSet::new(),
            until: now.moment + time,
        };
        let names = self.put_kick(kick, table, now)?;
        self.shared.lock().note_kick(&selector, who, self.epoch.stamp(now.moment));
        self.kicked.notify_one();
        Some(names)
    }

    fn put_kick(&self, mut kick: Kick, table: &Table, now: Now) -> Option<BTreeSet<String>> {
        let rule = RuleIndex::from_iter([(kick.selector.clone(), ())]);
        let is_meant = |who: &Who| who.key.is_some() && !rule.matching(who).is_empty();
        let here = Vec::from_iter(table.payers().iter().map(|payer| payer.who()).filter(|who| is_meant(who)));
        let key_of = |who: &Who| Some((who.tenant.as_deref().map(String::from), who.key?));
        kick.keys.extend(here.iter().filter_map(|who| key_of(who)));
        if !self.blocks.kick(kick.clone(), now.moment) {
            return None;
        }
        let mut names = BTreeSet::from_iter(here.iter().map(|who| who.name()));
        // A machine that is offline can be renamed too.
        let is_by_name = kick.selector.name().is_some();
        if (is_by_name || names.is_empty()) && kick.until > now.moment {
            let mut database = self.database.lock();
            let mut note = |who: &Who| {
                if is_meant(who) {
                    names.insert(who.name());
                    kick.keys.extend(key_of(who).filter(|_| is_by_name));
                }
            };
            let sums = self.collect(now);
            let month = sums.usage.month;
            for ((_, who), _) in sums.unsaved.iter().filter(|((its_month, _), _)| *its_month == month) {
                note(who);
            }
            drop(sums);
            let _ = database.read(|db| rows::scan(db, month, true, |who, _| note(&who)));
            self.blocks.kick(kick, now.moment);
        }
        self.has_unsaved_kicks.store(true, Relaxed);
        Some(names)
    }

    /// Stores what has changed. After a failure it is all still in memory, for the next call. Waits for the disk.
    pub fn save(&self, now: Now) {
        let mut database = self.database.lock();
        if std::mem::take(&mut database.is_replaced) {
            self.has_unsaved_kicks.store(true, Relaxed);
            self.shared.lock().is_unsaved = true;
            self.journal.mark_held_names_unsaved();
            self.flow_changes.note_all();
            self.flow_changes.noted.notify_one();
        }
        let mut sums = self.collect(now);
        let (month, unsaved) = (sums.usage.month, std::mem::take(&mut sums.unsaved));
        drop(sums);
        let has_kicks = self.has_unsaved_kicks.swap(false, Relaxed);
        let stamp = self.epoch.stamp(now.moment);
        let has_jumped =
            self.stored_offset.lock().is_none_or(|offset| offset.abs_diff(now.wall - stamp.0) > 1000);
        let (row_stamp, shared) = self.shared.lock().begin_save(stamp);
        let is_due = shared.is_some()
            || has_kicks
            || has_jumped
            || !unsaved.is_empty()
            || self.trouble.lock().unwritable.is_some();
        let mut new_rows = 0;
        let saved = self.journal.save_held_names(|names| {
            if !is_due && names.is_empty() {
                return Ok(());
            }
            self.write(&mut database, now, |db| {
                new_rows = 0;
                for ((its_month, who), (bytes, _)) in &unsaved {
                    let new = rows::add(db, *its_month, who, by_protocol(*bytes), row_stamp)?;
                    new_rows += if *its_month == month { new } else { 0 };
                }
                if has_kicks {
                    self.blocks.save(db, self.epoch)?;
                }
                shared.iter().try_for_each(|shared| database::set(db, shared::NAME, shared))?;
                if has_jumped {
                    rows::remove_old_months(db, month)?;
                }
                rows::save_held_names(db, names)
            })
        });
        let mut sums = self.sums.lock();
        if saved.is_ok() {
            sums.rows += new_rows;
            return;
        }
        self.has_unsaved_kicks.fetch_or(has_kicks, Relaxed);
        self.shared.lock().is_unsaved |= shared.is_some();
        for (payer, (bytes, groups)) in unsaved {
            add(&mut sums.unsaved.entry(payer).or_insert((Bytes::default(), groups)).0, bytes);
        }
    }

    /// Every write also stores the clock.
    fn write(
        &self,
        database: &mut Database,
        now: Now,
        mut act: impl FnMut(&Connection) -> rusqlite::Result<()>,
    ) -> Result<(), ()> {
        let month = self.sums.lock().usage.month;
        let clock = StoredClock {
            stamp: self.epoch.stamp(now.moment),
            wall: now.wall,
            year_and_month: (month.year, month.number),
        };
        let written = database.write(|db| act(db).and_then(|()| database::set(db, "clock", clock)));
        self.save_failures.add(written.is_err().into());
        self.trouble.lock().unwritable = written.clone().err();
        written.map(|()| *self.stored_offset.lock() = Some(clock.wall - clock.stamp.0)).map_err(drop)
    }

    /// Finishes a migration, and looks for files that were set aside. Waits for the disk.
    pub fn tidy(&self) {
        let mut database = self.database.lock();
        let finished = format_1::finish(&mut database);
        let damaged = database.state.iter().flat_map(StateDir::names_set_aside).collect();
        let mut trouble = self.trouble.lock();
        *trouble = Trouble { damaged, unwritable: trouble.unwritable.take().or(finished.err()) };
    }

    pub fn trouble(&self) -> Trouble {
        self.trouble.lock().clone()
    }

    /// What an earlier process stored of a port's flows.
    pub fn take_flows<T: DeserializeOwned>(&self, port: &str) -> Vec<T> {
        let states = self.earlier_flows.lock().remove(port).unwrap_or_default();
        states.iter().filter_map(|state| serde_json::from_str(state).ok()).collect()
    }

    /// For when every port has taken its own.
    pub fn forget_earlier_flows(&self) {
        *self.earlier_flows.lock() = HashMap::new();
    }

    /// The last VNI and Lamport ID that a peer relay's port gave out. Waits for the disk.
    pub fn last_ids(&self, port: &str) -> Option<(u32, u64)> {
        self.database.lock().read(|db| database::get(db, port)).ok()?
    }

    /// Stores the rows that `describe` gives for `ids`, in place of all others if they `are_all`. Waits for the disk.
    pub fn save_flows(
        &self,
        (ids, are_all): (&BTreeSet<RowId>, bool),
        describe: impl Fn(RowId) -> Option<FlowRow>,
        last_ids: Option<(&str, (u32, u64))>,
        now: Now,
    ) -> bool {
        let written = self.write(&mut self.database.lock(), now, |db| {
            if are_all {
                db.execute("DELETE FROM flows", [])?;
            }
            ids.iter().try_for_each(|&id| flows::save(db, id, describe(id)))?;
            last_ids.iter().try_for_each(|(port, ids)| database::set(db, port, ids))
        });
        written.is_ok()
    }

    /// Lets the next relay have the state directory.
    pub fn close(&self) {
        self.database.lock().close();
    }
}
