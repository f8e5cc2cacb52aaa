//! The rows of usage and of held names: adding to them, adding them up, and listing them.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use relayd_common::limits::metering::USAGE_MONTHS;
use relayd_fleet::UsageRecord;
use relayd_sessions::Who;
use relayd_sessions::ledger::{HeldName, Month, OTHERS};
use relayd_wire::status::UsageRow;
use rusqlite::{Connection, Result, Row};

use super::database::json;
use super::time::Stamp;
use crate::Machine;

/// A [`Who`] as its columns. The first four tell one machine from another in a listing.
fn columns(who: &Who) -> [String; 7] {
    let (user, tags) = who.machine.as_ref().map(|it| (it.user(), it.tags())).unwrap_or_default();
    [
        who.tenant.as_deref().unwrap_or_default().into(),
        who.name(),
        user.unwrap_or_default().into(),
        json(tags),
        who.key.map(|key| key.to_string()).unwrap_or_default(),
        who.ip.map(|ip| ip.to_string()).unwrap_or_default(),
        json(&who.former_names),
    ]
}

fn texts<'r, const N: usize>(row: &'r Row<'_>) -> [&'r str; N] {
    std::array::from_fn(|column| {
        row.get_ref(column).ok().and_then(|value| value.as_str().ok()).unwrap_or_default()
    })
}

fn list(text: &str) -> Vec<String> {
    serde_json::from_str(text).unwrap_or_default()
}

fn some(text: &str) -> Option<&str> {
    (!text.is_empty()).then_some(text)
}

pub(crate) fn who([tenant, name, user, tags, key, address, former_names]: [&str; 7]) -> Who {
    let is_nameless = name == some(key).unwrap_or(Who::KEYLESS) && user.is_empty() && tags == "[]";
    Who {
        key: some(key).and_then(|key| key.parse().ok()),
        tenant: some(tenant).map(Arc::from),
        machine: (!is_nameless).then(|| Machine::new(name, Some(user), &list(tags))),
        ip: address.parse().ok(),
        former_names: list(former_names),
    }
}

/// Adds to a payer's rows, and returns how many of them are new.
pub(super) fn add<'p>(
    db: &Connection,
    month: Month,
    who: &Who,
    bytes: impl Iterator<Item = (&'p str, u64)>,
    now: Stamp,
) -> Result<usize> {
    let mut add = db.prepare_cached(
        "INSERT INTO usage VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11) \
         ON CONFLICT DO UPDATE SET bytes = min(bytes + ?10, 1 << 61), changed = ?11 RETURNING bytes = ?10",
    )?;
    let (month, [tenant, name, user, tags, key, address, former]) = (month.to_string(), &columns(who));
    let mut new = 0;
    for (protocol, bytes) in bytes.filter(|&(_, bytes)| bytes > 0) {
        let bytes = bytes.min(1 << 61) as i64;
        let row = (&month, tenant, name, user, tags, key, address, former, protocol, bytes, now.0);
        new += usize::from(add.query_row(row, |row| row.get::<_, bool>(0))?);
    }
    Ok(new)
}

/// Gives `each` what every payer has sent in a month, and returns the number of rows. Unless it `is_by_payer` it gives
/// only each tenant's sum, which is several times quicker.
pub(super) fn scan(
    db: &Connection,
    month: Month,
    is_by_payer: bool,
    mut each: impl FnMut(Who, u64),
) -> Result<usize> {
    let mut select = db.prepare_cached(if is_by_payer {
        "SELECT tenant, name, login, tags, key, address, former_names, bytes, 1 FROM usage WHERE month = ?"
    } else {
        "SELECT tenant, '', '', '[]', '', '', '[]', CAST(total(bytes) AS BIGINT), count(*) FROM usage WHERE month = ? GROUP BY tenant"
    })?;
    let (mut rows, mut count) = (select.query([month.to_string()])?, 0);
    while let Some(row) = rows.next()? {
        each(who(texts(row)), row.get::<_, i64>(7).unwrap_or(0).max(0) as u64);
        count += row.get::<_, i64>(8)? as usize;
    }
    Ok(count)
}

/// Looks at the next rows after `last`. Returns those that have changed since `stamp`, and the last that it saw if there may be more.
pub(super) fn changed(
    db: &Connection,
    stamp: i64,
    last: &[String; 9],
    most: usize,
) -> Result<(Vec<UsageRecord>, Option<[String; 9]>)> {
    const KEY: &str = "month, tenant, name, login, tags, key, address, former_names, protocol";
    let sql = format!(
        "SELECT {KEY}, bytes, changed FROM usage WHERE ({KEY}) > (?, ?, ?, ?, ?, ?, ?, ?, ?) ORDER BY {KEY} LIMIT {most}"
    );
    let mut select = db.prepare_cached(&sql)?;
    let (mut rows, mut seen, mut records) = (select.query(rusqlite::params_from_iter(last))?, 0, Vec::new());
    while let Some(row) = rows.next()? {
        let columns = || texts(row).map(String::from);
        if row.get::<_, i64>(10).unwrap_or(i64::MAX) >= stamp {
            records.push(UsageRecord { columns: columns(), bytes: row.get(9).unwrap_or(0) });
        }
        seen += 1;
        if seen == most {
            return Ok((records, Some(columns())));
        }
    }
    Ok((records, None))
}

/// The oldest first. It takes one lookup for each.
pub(super) fn months(db: &Connection) -> Result<Vec<String>> {
    let mut next = db.prepare_cached("SELECT min(month) FROM usage WHERE month > ?")?;
    let mut months = Vec::<String>::new();
    while let Some(month) = next.query_row([months.last().map_or("", String::as_str)], |row| row.get(0))? {
        months.push(month);
    }
    Ok(months)
}

/// Counts back from the month before `present`, so a clock that is wrong either way removes none that must be kept.
pub(super) fn remove_old_months(db: &Connection, present: Month) -> Result<()> {
    for month in months(db)?.iter().rev().filter(|&month| *month < present.to_string()).skip(USAGE_MONTHS) {
        db.execute("DELETE FROM usage WHERE month = ?", [month])?;
    }
    Ok(())
}

/// A month by machine. It takes memory only for those that it keeps.
pub(crate) struct Listing {
    /// The heaviest first.
    pub machines: Vec<UsageRow>,
    /// Each tenant's sum of those that there was no room for.
    pub others: BTreeMap<Option<String>, UsageRow>,
    most: usize,
}

fn add_bytes(row: &mut UsageRow, protocol: &str, bytes: u64) {
    if bytes > 0 {
        let sum = row.bytes.entry(protocol.to_owned()).or_default();
        *sum = sum.saturating_add(bytes);
    }
}

fn empty_row([tenant, name, user, tags]: &[String; 4]) -> UsageRow {
    let machine = Machine::new(name, Some(user), &list(tags));
    UsageRow { tenant: some(tenant).map(String::from), machine, key: None, bytes: BTreeMap::new() }
}

impl Listing {
    /// `unsaved` is what the database lacks.
    pub(super) fn read(
        db: &Connection,
        month: Month,
        unsaved: &[(Arc<Who>, &str, u64)],
        most: usize,
    ) -> Result<Self> {
        let mut newest = BTreeMap::new();
        for (who, protocol, bytes) in unsaved {
            let [tenant, name, user, tags, ..] = columns(who);
            let row = newest.entry([tenant, name, user, tags]).or_insert_with_key(empty_row);
            row.key = who.key;
            add_bytes(row, protocol, *bytes);
        }
        let mut listing = Self { machines: Vec::new(), others: BTreeMap::new(), most };
        let mut select = db.prepare_cached(
            "SELECT tenant, name, login, tags, key, protocol, bytes, changed FROM usage WHERE month = ? \
             ORDER BY tenant, name, login, tags",
        )?;
        let mut rows = select.query([month.to_string()])?;
        // The machine in hand, and when the key that it shows was used.
        let mut open: Option<([String; 4], UsageRow, i64)> = None;
        while let Some(row) = rows.next()? {
            let [machine @ .., key, protocol] = texts::<6>(row);
            if let Some((_, done, _)) = open.take_if(|(columns, ..)| *columns != machine) {
                listing.push(done);
            }
            let (_, sum, used) = open.get_or_insert_with(|| {
                let columns = machine.map(String::from);
                let (sum, used) = newest
                    .remove(&columns)
                    .map_or_else(|| (empty_row(&columns), i64::MIN), |sum| (sum, i64::MAX));
                (columns, sum, used)
            });
            let [bytes, changed] = [6, 7].map(|column| row.get::<_, i64>(column).unwrap_or(0).max(0));
            add_bytes(sum, protocol, bytes as u64);
            if changed > *used {
                (sum.key, *used) = (key.parse().ok(), changed);
            }
        }
        for row in open.map(|(_, row, _)| row).into_iter().chain(newest.into_values()) {
            listing.push(row);
        }
        listing.cut();
        Ok(listing)
    }

    fn push(&mut self, row: UsageRow) {
        self.machines.push(row);
        if self.machines.len() / 2 >= self.most {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.machines.sort_by_cached_key(|row| Reverse(row.total()));
        for row in self.machines.drain(self.most.min(self.machines.len())..) {
            let others = self.others.entry(row.tenant.clone()).or_insert_with(|| {
                empty_row(&[row.tenant.unwrap_or_default(), OTHERS.into(), String::new(), String::new()])
            });
            for (protocol, bytes) in &row.bytes {
                add_bytes(others, protocol, *bytes);
            }
        }
    }
}

pub(super) fn held_names(db: &Connection) -> Result<Vec<HeldName>> {
    let held = |row: &Row<'_>| {
        let [tenant, key, name] = texts(row);
        Ok(key.parse().ok().map(|key| (some(tenant).map(Arc::from), key, name.to_owned())))
    };
    db.prepare("SELECT tenant, key, name FROM held_names")?
        .query_map([], held)?
        .filter_map(Result::transpose)
        .collect()
}

pub(super) fn save_held_names(db: &Connection, changes: &BTreeMap<HeldName, bool>) -> Result<()> {
    for ((tenant, key, name), &is_held) in changes {
        let sql = match is_held {
            true => "INSERT OR IGNORE INTO held_names VALUES (?, ?, ?)",
            false => "DELETE FROM held_names WHERE (tenant, key, name) = (?, ?, ?)",
        };
        db.prepare_cached(sql)?.execute((tenant.as_deref().unwrap_or_default(), key.to_string(), name))?;
    }
    Ok(())
}
