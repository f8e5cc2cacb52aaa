//! What people call a key.

use std::fmt;
use std::sync::Arc;

use relayd_common::limits::admission::{MACHINE_NAME_BYTES, MACHINE_TAGS};
use relayd_common::text::printable;
use serde::{Deserialize, Serialize};

/// A machine's name, user and tags. They are untrusted text, which `Display` escapes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "Parts", into = "Parts")]
pub struct Machine(Arc<Parts>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
struct Parts {
    name: String,
    user: Option<String>,
    tags: Vec<String>,
}

impl Machine {
    #[doc(hidden)]
    pub fn new(name: &str, user: Option<&str>, tags: &[String]) -> Self {
        let tags = tags.iter().take(MACHINE_TAGS).map(|tag| cut(tag)).collect();
        Self(Arc::new(Parts { name: cut(name), user: user.filter(|user| !user.is_empty()).map(cut), tags }))
    }

    /// A node by its DNS name, without the tailnet's `domain`. A tagged node belongs to its tags, and has no user.
    #[doc(hidden)]
    pub fn of_node(name: &str, domain: Option<&str>, user: Option<&str>, tags: &[String]) -> Option<Self> {
        let name = match name.split_once('.') {
            Some((label, rest)) if domain.is_none_or(|domain| domain == rest) => label,
            _ => name.trim_end_matches('.'),
        };
        (!name.is_empty()).then(|| Self::new(name, user.filter(|_| tags.is_empty()), tags))
    }

    /// Its name, such as `laptop`.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The login name of its user.
    pub fn user(&self) -> Option<&str> {
        self.0.user.as_deref()
    }

    /// Its tags, each with `tag:` in front.
    pub fn tags(&self) -> &[String] {
        &self.0.tags
    }
}

/// The start of a name that is too long.
pub fn cut(text: &str) -> String {
    text[..text.floor_char_boundary(MACHINE_NAME_BYTES)].to_owned()
}

impl fmt::Display for Machine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let owners: Vec<_> = self.0.user.iter().chain(&self.0.tags).map(String::as_str).collect();
        match owners.as_slice() {
            [] => f.write_str(&printable(self.name())),
            _ => f.write_str(&printable(&format!("{} ({})", self.name(), owners.join(", ")))),
        }
    }
}

impl From<Parts> for Machine {
    fn from(Parts { name, user, tags }: Parts) -> Self {
        Self::new(&name, user.as_deref(), &tags)
    }
}

impl From<Machine> for Parts {
    fn from(machine: Machine) -> Self {
        Arc::unwrap_or_clone(machine.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_tailnets_own_domain_is_cut_off() {
        let shown = |name, tags: &[String]| {
            Machine::of_node(name, Some("a.ts.net."), Some("ann"), tags).map(|machine| machine.to_string())
        };
        assert_eq!(shown("laptop.a.ts.net.", &[]).unwrap(), "laptop (ann)");
        assert_eq!(shown("laptop.b.ts.net.", &["tag:ci".into()]).unwrap(), "laptop.b.ts.net (tag:ci)");
        assert_eq!(shown("", &[]), None);
    }

    #[test]
    fn a_name_is_bounded_and_cannot_start_a_line() {
        assert_eq!(Machine::new("a\nb\x1b", None, &[]).to_string(), "a\\nb\\u{1b}");
        assert!(Machine::new(&"€".repeat(999), None, &[]).name().len() <= MACHINE_NAME_BYTES);
    }
}
