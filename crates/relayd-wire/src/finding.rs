//! What a check found. The problem list, the host's advice, the doctor and the log all use this.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    #[default]
    Ok,
    /// It could not be checked, or does not apply.
    Skip,
    /// It is at risk, is broken for some, or works less well than it could.
    Warn,
    Fail,
}

impl Severity {
    /// For a terminal, where a failure should stand out.
    pub fn word(self) -> &'static str {
        ["ok", "skip", "warn", "FAIL"][self as usize]
    }
}

/// Its texts may quote strangers, so escape them for a terminal or the log.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Finding {
    /// The doctor's name for it.
    pub check: String,
    pub severity: Severity,
    /// The evidence.
    pub seen: String,
    pub cause: String,
    pub fix: String,
    /// The rest is for the problem list. This is the label in the metrics.
    pub kind: String,
    /// Tells it from others of its kind, and stays the same while it lasts.
    #[serde(skip)]
    pub subject: String,
    pub age_seconds: u64,
}

impl Finding {
    /// A warning if there is a fix to give.
    pub fn new(check: &str, seen: impl Into<String>, fix: Option<String>) -> Self {
        let severity = if fix.is_some() { Severity::Warn } else { Severity::Ok };
        Self {
            check: check.into(),
            severity,
            seen: seen.into(),
            fix: fix.unwrap_or_default(),
            ..Self::default()
        }
    }

    /// The cause and the fix, as far as it has them.
    pub fn advice(&self) -> Option<String> {
        Some(format!("{} {}", self.cause, self.fix).trim().to_owned()).filter(|advice| !advice.is_empty())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.seen)?;
        if !self.kind.is_empty() {
            write!(f, " (for {})", relayd_common::text::duration(self.age_seconds))?;
        }
        self.advice().map_or(Ok(()), |advice| write!(f, ". {advice}"))
    }
}
