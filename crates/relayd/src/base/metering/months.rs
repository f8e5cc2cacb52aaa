//! Each machine's usage in the state directory, in a file for each month.

use relayd_common::limits::metering::{USAGE_FILE_BYTES, USAGE_MONTHS};
use relayd_sessions::UsageBook;
use relayd_sessions::metering::{Month, Usage};
use relayd_wire::status::UsageRow;
use serde::{Deserialize, Serialize};

use crate::base::state_dir::StateDir;
use crate::{Error, Machine};

const FORMAT: u32 = 1;
/// The name and the protocol of bytes that only `usage.json` knows of.
const UNATTRIBUTED: [&str; 2] = ["(unattributed)", "unknown"];

#[derive(Deserialize, Serialize)]
struct Stored {
    format: u32,
    machines: Vec<UsageRow>,
}

pub(super) struct Months {
    state: Option<StateDir>,
    book: UsageBook,
    /// The one that the book holds.
    pub month: Month,
    /// False if its file could not be read, which is then left as it is.
    may_write: bool,
    is_failing: bool,
}

pub(super) fn label(month: Month) -> String {
    format!("{:04}-{:02}", month.year, month.number)
}

fn file_name(label: &str) -> String {
    format!("usage.{label}.json")
}

/// The relay's and each tenant's sum.
pub(super) fn totals(month: Month, rows: &[UsageRow]) -> Usage {
    let mut usage = Usage { month, ..Usage::default() };
    for row in rows {
        let of_tenant = row.tenant.clone().map(|tenant| usage.tenants.entry(tenant).or_default());
        for sum in of_tenant.into_iter().chain([&mut usage.relay]) {
            *sum = sum.saturating_add(row.total());
        }
    }
    usage
}

impl Months {
    /// `quota_usage` is what `usage.json` holds.
    pub fn open(state: Option<StateDir>, book: UsageBook, month: Month, quota_usage: Usage) -> Self {
        let mut months = Self { state, book, month: Month::default(), may_write: false, is_failing: false };
        if quota_usage.relay > 0 {
            months.turn_to(quota_usage.month);
            months.carry_over(quota_usage);
        }
        months.turn_to(month);
        months
    }

    fn carry_over(&self, known: Usage) {
        let add = |tenant, bytes| {
            let [name, protocol] = UNATTRIBUTED;
            let machine = Machine::new(name, None, &[]);
            if bytes > 0 {
                self.book.add_row(UsageRow {
                    tenant,
                    machine,
                    key: None,
                    bytes: [(protocol.into(), bytes)].into(),
                });
            }
        };
        let counted = totals(self.month, &self.book.rows());
        let mut missing = known.relay.saturating_sub(counted.relay);
        for (tenant, bytes) in known.tenants {
            let bytes = bytes.saturating_sub(counted.tenants.get(&tenant).copied().unwrap_or(0)).min(missing);
            missing -= bytes;
            add(Some(tenant), bytes);
        }
        add(None, missing);
    }

    /// Stores the book, and fills it with what is known of `month`. Waits for the disk.
    pub fn turn_to(&mut self, month: Month) {
        if month == self.month {
            return;
        }
        self.save();
        self.book.take();
        self.month = month;
        let found = self.read(&label(month));
        self.may_write = found.is_ok();
        match found {
            Ok(rows) => rows.into_iter().for_each(|row| self.book.add_row(row)),
            Err(error) => tracing::warn!("{error}. Until then the machines' usage is not stored."),
        }
        self.book.take_changed();
    }

    pub fn read(&self, label: &str) -> Result<Vec<UsageRow>, Error> {
        let Some(state) = &self.state else { return Ok(Vec::new()) };
        let name = file_name(label);
        let Some(text) = state.read_up_to(&name, USAGE_FILE_BYTES)? else { return Ok(Vec::new()) };
        let damaged = |cause: String| state.damaged(&name, cause, "that month's usage at zero");
        match serde_json::from_str(&text).map_err(|cause| damaged(cause.to_string()))? {
            Stored { format: FORMAT, machines } => Ok(machines),
            Stored { format, .. } => {
                Err(damaged(format!("it has format {format}, and this relayd reads {FORMAT}")))
            }
        }
    }

    /// The oldest first.
    pub fn labels(&self) -> Vec<String> {
        let is_label =
            |text: &&str| text.len() == 7 && text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
        let of_file = |name: String| {
            Some(name.strip_prefix("usage.")?.strip_suffix(".json").filter(is_label)?.to_owned())
        };
        let stored = self.state.iter().flat_map(StateDir::names).filter_map(of_file);
        Vec::from_iter(std::collections::BTreeSet::from_iter(stored.chain([label(self.month)])))
    }

    /// Waits for the disk, if anything has changed. Counting goes on after a failure.
    pub fn save(&mut self) {
        let is_due = self.book.take_changed() || self.is_failing;
        let Some(state) = self.state.clone().filter(|_| is_due && self.may_write) else { return };
        let stored = Stored { format: FORMAT, machines: self.book.rows() };
        let text = serde_json::to_string(&stored).unwrap_or_default() + "\n";
        let written = state.replace(&file_name(&label(self.month)), &text);
        if let (Err(error), false) = (&written, self.is_failing) {
            tracing::warn!("{error}. Until then a restart loses the machines' newest usage.");
        }
        self.is_failing = written.is_err();
        // Later months are not counted, so a clock that is set back removes nothing.
        let earlier = self.labels().into_iter().rev().filter(|other| *other <= label(self.month));
        earlier.skip(USAGE_MONTHS).for_each(|old| state.remove(&file_name(&old)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_old_total_carries_over_once_and_months_are_kept_within_their_bound() {
        let directory = tempfile::tempdir().unwrap();
        let month = |count: i32| Month { year: 2026 + count / 12, number: 1 + (count % 12) as u8 };
        let old = Usage { month: month(0), relay: 100, tenants: [("lab".into(), 70)].into() };
        let open = |count| {
            Months::open(
                StateDir::open(directory.path()).ok(),
                UsageBook::default(),
                month(count),
                old.clone(),
            )
        };
        open(0).save();
        let mut months = open(1);
        let rows = months.read("2026-01").unwrap();
        assert_eq!((totals(month(0), &rows), months.book.rows().len()), (old.clone(), 0));

        for count in 1..=20 {
            months.turn_to(month(count));
            months.book.add_row(rows[0].clone());
        }
        months.save();
        assert_eq!((months.labels().len(), months.labels()[0].as_str()), (USAGE_MONTHS, "2026-09"));
    }
}
