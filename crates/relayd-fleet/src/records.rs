//! What goes to the database, and what comes back.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// One relay's sums for a month, or several's together.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Totals {
    pub month: String,
    pub relay: u64,
    pub tenants: BTreeMap<String, u64>,
    /// By selector, for the rules with a quota. Those that have sent nothing are left out.
    pub groups: BTreeMap<String, u64>,
    /// A digest of those rules' selectors. `groups` says nothing to a relay that has others.
    pub rules: String,
}

impl Totals {
    pub fn add(&mut self, other: &Self) {
        self.relay = self.relay.saturating_add(other.relay);
        for (sums, more) in [(&mut self.tenants, &other.tenants), (&mut self.groups, &other.groups)] {
            for (name, &bytes) in more {
                let sum = sums.entry(name.clone()).or_default();
                *sum = sum.saturating_add(bytes);
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct SharedKick {
    pub selector: String,
    /// As the operator wrote it.
    pub who: String,
    /// JSON.
    pub keys: String,
    /// None left lifts it.
    pub left: Duration,
    /// The newer of two kicks of one selector holds. `None` if that is not known.
    pub age: Option<Duration>,
}

/// What the other relays have to say.
#[derive(Debug, Default)]
pub struct Exchange {
    /// Each one's ID, how far its rows have come, and its sums.
    pub totals: Vec<(String, i64, Totals)>,
    /// The selectors that their options block.
    pub blocks: Vec<String>,
    /// All that are in force, this relay's too.
    pub kicks: Vec<SharedKick>,
}

/// A row of the ledger.
#[derive(Clone, Debug)]
pub struct UsageRecord {
    /// The month, tenant, name, login, tags, key, address, former names and protocol.
    pub columns: [String; 9],
    pub bytes: i64,
}
