//! What each machine has sent in one month.
//!
//! The packet path adds to its account's counters. They come here when they are collected, or when the account ends.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd_common::Reason;
use relayd_common::limits::metering::{METERED_KEYS, METERED_MACHINES, METERED_TENANTS};
use relayd_wire::machine::Machine;
use relayd_wire::status::UsageRow;

use crate::Who;

/// The name of the machines that were too many to keep apart.
const OTHERS: &str = "(others)";

relayd_common::reasons! {
    pub enum Protocol {
        Derp = "derp",
        Mesh = "mesh",
        PeerRelay = "peer_relay",
        Hub = "wireguard_hub",
        Forward = "wireguard_forward",
    }
}

/// A handle to the rows.
#[derive(Clone, Default)]
pub struct UsageBook(Arc<Mutex<Rows>>);

/// By tenant and name, so that a machine keeps its row when its key changes.
type Class = BTreeMap<(Option<String>, String), UsageRow>;

#[derive(Default)]
struct Rows {
    named: Class,
    keys: Class,
    others: Class,
    is_changed: bool,
}

impl UsageBook {
    pub(crate) fn add(&self, who: &Who, bytes: [u64; Protocol::ALL.len()]) {
        let used = Protocol::ALL.iter().zip(bytes).filter(|&(_, bytes)| bytes > 0);
        self.add_row(UsageRow {
            tenant: who.tenant.as_deref().map(String::from),
            machine: who.machine.clone().unwrap_or_else(|| Machine::new(&who.name(), None, &[])),
            key: who.key,
            bytes: used.map(|(protocol, bytes)| (protocol.label().to_owned(), bytes)).collect(),
        });
    }

    pub fn add_row(&self, row: UsageRow) {
        let Rows { named, keys, others, is_changed } = &mut *self.0.lock();
        *is_changed = true;
        let (class, most) = match row.machine.name() {
            OTHERS => return add_to_others(others, row),
            name if name.starts_with("nodekey:") => (keys, METERED_KEYS),
            _ => (named, METERED_MACHINES),
        };
        merge(class, row);
        if class.len() >= most {
            let mut rows: Vec<_> = std::mem::take(class).into_iter().collect();
            rows.sort_by_cached_key(|(_, row)| row.total());
            class.extend(rows.drain(most / 2..));
            rows.into_iter().for_each(|(_, row)| add_to_others(others, row));
        }
    }

    /// The heaviest first.
    pub fn rows(&self) -> Vec<UsageRow> {
        let Rows { named, keys, others, .. } = &*self.0.lock();
        let mut rows: Vec<_> = [named, keys, others].into_iter().flat_map(Class::values).cloned().collect();
        rows.sort_by_cached_key(|row| std::cmp::Reverse(row.total()));
        rows
    }

    /// Empties it, as at the end of a month.
    pub fn take(&self) -> Vec<UsageRow> {
        Self(Arc::new(Mutex::new(std::mem::take(&mut *self.0.lock())))).rows()
    }

    /// Whether anything was added since this was last asked.
    pub fn take_changed(&self) -> bool {
        std::mem::take(&mut self.0.lock().is_changed)
    }
}

fn add_to_others(others: &mut Class, row: UsageRow) {
    let is_apart =
        others.len() < METERED_TENANTS || others.contains_key(&(row.tenant.clone(), OTHERS.into()));
    let tenant = row.tenant.map(|tenant| if is_apart { tenant } else { OTHERS.into() });
    merge(others, UsageRow { tenant, machine: Machine::new(OTHERS, None, &[]), key: None, bytes: row.bytes });
}

fn merge(class: &mut Class, mut row: UsageRow) {
    let place = (row.tenant.clone(), row.machine.name().to_owned());
    for (protocol, before) in class.remove(&place).into_iter().flat_map(|before| before.bytes) {
        let bytes = row.bytes.entry(protocol).or_default();
        *bytes = bytes.saturating_add(before);
    }
    class.insert(place, row);
}

#[cfg(test)]
mod tests {
    use relayd_wire::key::NodeKey;

    use super::*;

    #[test]
    fn strangers_push_out_neither_a_machine_nor_a_heavy_key_and_no_byte_is_lost() {
        let book = UsageBook::default();
        let who = |number: u32, name: Option<&str>| Who {
            key: Some(NodeKey::from_bytes(std::array::from_fn(|at| number.to_le_bytes()[at % 4]))),
            tenant: None,
            ip: None,
            machine: name.map(|name| Machine::new(name, None, &[])),
        };
        book.add(&who(0, Some("laptop")), [1, 0, 0, 0, 0]);
        book.add(&who(1, None), [1_000_000, 0, 0, 0, 0]);
        (2..5002).for_each(|number| book.add(&who(number, None), [10, 0, 0, 0, 0]));
        book.add(&who(9999, Some("laptop")), [0, 0, 2, 0, 0]);

        let rows = book.rows();
        assert!(rows.len() <= METERED_KEYS + 2 && rows[0].key == who(1, None).key);
        assert_eq!(rows.iter().map(UsageRow::total).sum::<u64>(), 1_050_003);
        let laptop = rows.iter().find(|row| row.machine.name() == "laptop").unwrap();
        assert_eq!(laptop.bytes, [("derp".into(), 1), ("peer_relay".into(), 2)].into());
    }
}
