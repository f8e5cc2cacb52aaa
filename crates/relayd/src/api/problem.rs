use std::fmt;
use std::time::Duration;

use relayd_common::text::printable;

/// Something that is wrong with a relay now. It goes away by itself once its cause does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// The same label as in the metrics.
    pub kind: &'static str,
    /// Whether a service is broken, and not only at risk or broken for some.
    pub is_failure: bool,
    /// The evidence. It may quote untrusted text, which `Display` escapes.
    pub seen: String,
    /// The likely cause.
    pub cause: String,
    /// What to do.
    pub fix: String,
    /// How long it has lasted.
    pub age: Duration,
    /// The doctor's name for it.
    pub(crate) check: &'static str,
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&printable(&format!("{}. {} {}", self.seen, self.cause, self.fix)))
    }
}
