//! The month's usage in the state directory.

use std::collections::BTreeMap;

use relayd_common::limits::metering::USAGE_FILE_BYTES;
use relayd_sessions::metering::{Month, Usage};
use serde::{Deserialize, Serialize};

use crate::base::state_dir::StateDir;
use crate::{Error, ErrorKind};

const FILE: &str = "usage.json";
const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

#[derive(Deserialize, Serialize)]
struct Stored {
    format: u32,
    year: i32,
    month: u8,
    bytes: u64,
    tenants: BTreeMap<String, u64>,
}

pub(super) fn load(state: &StateDir) -> Result<Usage, Error> {
    let Some(text) = state.read_up_to(FILE, USAGE_FILE_BYTES)? else { return Ok(Usage::default()) };
    let damaged = |cause: String| state.damaged(FILE, cause, "this month's usage at zero");
    if let Ok(Versioned { format }) = serde_json::from_str(&text)
        && format > FORMAT
    {
        let path = state.path().join(FILE);
        let problem = format!(
            "a newer relayd wrote {} (format {format}; this one reads {FORMAT}); upgrade relayd",
            path.display()
        );
        return Err(Error::new(ErrorKind::Storage, problem));
    }
    match serde_json::from_str(&text).map_err(|cause| damaged(cause.to_string()))? {
        Stored { format: FORMAT, year: year @ 0..=9999, month: number @ 1..=12, bytes, tenants } => {
            Ok(Usage { month: Month { year, number }, relay: bytes, tenants })
        }
        _ => Err(damaged("its format, year or month is impossible".to_owned())),
    }
}

/// Keeps the file up to date.
pub(super) struct Store {
    state: StateDir,
    saved: Usage,
    is_failing: bool,
}

impl Store {
    pub fn new(state: StateDir, saved: Usage) -> Self {
        Self { state, saved, is_failing: false }
    }

    /// Says whether the file now holds `usage`. If not, it still holds what it did, and counting goes on.
    pub fn save(&mut self, usage: Usage) -> bool {
        if usage == self.saved {
            return true;
        }
        let Month { year, number: month } = usage.month;
        let stored =
            Stored { format: FORMAT, year, month, bytes: usage.relay, tenants: usage.tenants.clone() };
        let written = self.state.replace(FILE, &format!("{}\n", serde_json::json!(stored)));
        match (&written, std::mem::replace(&mut self.is_failing, written.is_err())) {
            (Err(error), false) => tracing::warn!("{error}. Until then a restart loses the newest usage."),
            (Ok(()), true) => tracing::info!("usage is being stored again"),
            _ => {}
        }
        if written.is_ok() {
            self.saved = usage;
        }
        written.is_ok()
    }
}
