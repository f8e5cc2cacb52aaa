//! Who a key is, and how a rule names it.

use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use relayd_common::limits::admission::MACHINE_NAME_BYTES;
use relayd_common::tenant;
use relayd_common::text::printable;
use relayd_wire::key::NodeKey;
use relayd_wire::machine::Machine;
use relayd_wire::wireguard::parse_key;

/// Fewer would match strangers' keys by chance.
const LEAST_KEY_DIGITS: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Who {
    pub key: Option<NodeKey>,
    pub tenant: Option<Arc<str>>,
    pub machine: Option<Machine>,
    /// Where its latest DERP login came from.
    pub ip: Option<IpAddr>,
    /// Names that it has had and that a rule goes by, in lower case. A rename does not get it out from under the rule.
    pub former_names: Vec<String>,
}

impl Who {
    pub const KEYLESS: &str = "(no key)";

    /// Its name, or else its key.
    pub fn name(&self) -> String {
        match (&self.machine, self.key) {
            (Some(machine), _) => machine.name().to_owned(),
            (None, Some(key)) => key.to_string(),
            (None, None) => Self::KEYLESS.to_owned(),
        }
    }
}

/// `[TENANT/]` and then a name, `user:LOGIN`, `tag:TAG`, a node key or its start, a WireGuard key, or an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    tenant: Option<String>,
    subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Subject {
    Name(String),
    User(String),
    Tag(String),
    /// With `nodekey:`, in lower case.
    KeyStart(String),
    Key(NodeKey),
    Ip(IpAddr),
}

impl Selector {
    pub fn of_key(tenant: Option<&str>, key: NodeKey) -> Self {
        Self { tenant: tenant.map(String::from), subject: Subject::Key(key) }
    }

    pub fn tenant(&self) -> Option<&str> {
        self.tenant.as_deref()
    }

    /// The machine's name that it goes by, in lower case.
    pub fn name(&self) -> Option<&str> {
        if let Subject::Name(name) = &self.subject { Some(name) } else { None }
    }

    /// What a row that it matches has in one of its columns, in lower case.
    pub fn term(&self) -> String {
        match &self.subject {
            Subject::Name(text) | Subject::User(text) | Subject::Tag(text) | Subject::KeyStart(text) => {
                text.clone()
            }
            Subject::Key(key) => key.to_string(),
            Subject::Ip(ip) => ip.to_string(),
        }
    }

    /// Copies from `who` the key, name or address that it goes by.
    pub(crate) fn copy_subject(&self, who: &Who, to: &mut Who) {
        match &self.subject {
            Subject::Name(name) => to.former_names.push(name.clone()),
            Subject::KeyStart(_) | Subject::Key(_) => to.key = who.key,
            Subject::Ip(_) => to.ip = who.ip,
            Subject::User(_) | Subject::Tag(_) => {}
        }
    }
}

/// Rules by their selectors. Finding those for a key takes a few lookups, however many there are.
#[derive(Clone, Debug)]
pub struct RuleIndex<T> {
    rules: Vec<(Selector, T)>,
    by_subject: HashMap<Subject, Vec<usize>>,
    /// The lengths of the starts of keys.
    key_starts: BTreeSet<usize>,
}

impl<T> Default for RuleIndex<T> {
    fn default() -> Self {
        Self::from_iter([])
    }
}

impl<T> FromIterator<(Selector, T)> for RuleIndex<T> {
    fn from_iter<I: IntoIterator<Item = (Selector, T)>>(rules: I) -> Self {
        let rules = Vec::from_iter(rules);
        let (mut by_subject, mut key_starts) = (HashMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (place, (Selector { subject, .. }, _)) in rules.iter().enumerate() {
            by_subject.entry(subject.clone()).or_default().push(place);
            if let Subject::KeyStart(start) = subject {
                key_starts.insert(start.len());
            }
        }
        Self { rules, by_subject, key_starts }
    }
}

impl<T> std::ops::Deref for RuleIndex<T> {
    type Target = [(Selector, T)];

    fn deref(&self) -> &Self::Target {
        &self.rules
    }
}

impl<T> RuleIndex<T> {
    /// The places of the rules that apply to `who`, each once.
    pub fn matching(&self, who: &Who) -> Vec<usize> {
        let mut places = Vec::new();
        if self.rules.is_empty() {
            return places;
        }
        let mut look_up = |subject| places.extend(self.by_subject.get(&subject).into_iter().flatten());
        if let Some(machine) = &who.machine {
            look_up(Subject::Name(machine.name().to_ascii_lowercase()));
            if let Some(user) = machine.user() {
                look_up(Subject::User(user.to_ascii_lowercase()));
            }
            for tag in machine.tags() {
                look_up(Subject::Tag(tag.to_ascii_lowercase()));
            }
        }
        for name in &who.former_names {
            look_up(Subject::Name(name.clone()));
        }
        if let Some(key) = who.key {
            look_up(Subject::Key(key));
            let text = if self.key_starts.is_empty() { String::new() } else { key.to_string() };
            for &length in &self.key_starts {
                look_up(Subject::KeyStart(text[..length].to_owned()));
            }
        }
        if let Some(ip) = who.ip {
            look_up(Subject::Ip(ip));
        }
        places.retain(|&place| {
            self.rules[place].0.tenant().is_none_or(|its| who.tenant.as_deref() == Some(its))
        });
        places.sort_unstable();
        places.dedup();
        places
    }
}

impl FromStr for Selector {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let (tenant, rest) = match text.split_once('/') {
            // Base64 has slashes too.
            Some((tenant, rest)) if tenant::is_name(tenant) && parse_key(text).is_err() => {
                (Some(tenant), rest)
            }
            _ => (None, text),
        };
        let lower = rest.to_ascii_lowercase();
        let subject = match (lower.split_once(':'), parse_key(rest)) {
            (Some(("privkey", _)), _) => return Err("that is a private key; give the public one".into()),
            _ if rest.is_empty() || rest.len() > MACHINE_NAME_BYTES + "user:".len() => None,
            _ if let Ok(ip) = rest.parse::<IpAddr>() => Some(Subject::Ip(ip.to_canonical())),
            (None, Ok(key)) => Some(Subject::Key(NodeKey::from_bytes(key))),
            (None, Err(_)) => Some(Subject::Name(lower.clone())),
            (Some((_, "")), _) => None,
            (Some(("user", user)), _) => Some(Subject::User(user.into())),
            (Some(("tag", _)), _) => Some(Subject::Tag(lower.clone())),
            (Some(("nodekey", digits)), _) => lower.parse().ok().map(Subject::Key).or_else(|| {
                let is_start = (LEAST_KEY_DIGITS..64).contains(&digits.len());
                (is_start && digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
                    .then(|| Subject::KeyStart(lower.clone()))
            }),
            (Some(_), _) => None,
        };
        let expected = || {
            format!(
                "{text:?} names nobody; write a machine's name, user:LOGIN, tag:TAG, an IP address, a WireGuard key, or nodekey: \
                 and at least {LEAST_KEY_DIGITS} of its digits"
            )
        };
        Ok(Self { tenant: tenant.map(String::from), subject: subject.ok_or_else(expected)? })
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.tenant.iter().try_for_each(|tenant| write!(f, "{tenant}/"))?;
        match &self.subject {
            Subject::Name(text) | Subject::Tag(text) | Subject::KeyStart(text) => {
                f.write_str(&printable(text))
            }
            Subject::User(user) => write!(f, "user:{}", printable(user)),
            Subject::Key(key) => key.fmt(f),
            Subject::Ip(ip) => ip.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use relayd_wire::wireguard::key_text;

    use super::*;

    #[test]
    fn each_form_matches_only_whom_it_names() {
        let key = NodeKey::from_bytes([0xff; 32]);
        let machine = Machine::new("Laptop", Some("ann@example.com"), &["tag:ci".into()]);
        let who = Who {
            key: Some(key),
            tenant: Some("lab".into()),
            machine: Some(machine),
            ip: "fd00::1".parse().ok(),
            former_names: vec!["old".into()],
        };
        let matches = |text: &str| RuleIndex::from_iter([(text.parse().unwrap(), ())]).matching(&who) == [0];
        let keys = [key.to_string(), key_text(key.as_bytes()), format!("lab/{}", key_text(key.as_bytes()))];
        assert!(keys.iter().all(|text| matches(text)));
        assert!(
            [" laptop", "Old", "FD00::1", "lab/LAPTOP", "user:Ann@example.com", "tag:ci", "nodekey:FFFFFFFF"]
                .into_iter()
                .all(matches)
        );
        assert!(
            !["lap", "fd00::2", "home/laptop", "user:ann", "tag:c", "ci", "nodekey:fffffffe"]
                .into_iter()
                .any(matches)
        );
        for wrong in ["", "lab/", "tag:", "group:a", "nodekey:ff", "nodekey:gggggggg", "privkey:ab"] {
            assert!(wrong.parse::<Selector>().is_err(), "{wrong}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_reads_what_it_writes(text in "(a/)?(user:|tag:|nodekey:)?[a-cA0é.@:]{0,12}") {
            if let Ok(selector) = text.parse::<Selector>() {
                prop_assert_eq!(selector.to_string().parse(), Ok(selector));
            }
        }
    }
}
