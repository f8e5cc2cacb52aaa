//! Who a key is, and how a rule names it.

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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Who {
    pub key: Option<NodeKey>,
    pub tenant: Option<Arc<str>>,
    pub machine: Option<Machine>,
    /// Where its latest DERP login came from.
    pub ip: Option<IpAddr>,
}

impl Who {
    /// Its name, or else its key.
    pub fn name(&self) -> String {
        match (&self.machine, self.key) {
            (Some(machine), _) => machine.name().to_owned(),
            (None, Some(key)) => key.to_string(),
            (None, None) => "(no key)".to_owned(),
        }
    }
}

/// `[TENANT/]` and then a name, `user:LOGIN`, `tag:TAG`, a node key or its start, a WireGuard key, or an address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Selector {
    tenant: Option<String>,
    subject: Subject,
}

#[derive(Clone, Debug, PartialEq, Eq)]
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
    pub fn matches(&self, who: &Who) -> bool {
        let machine = who.machine.as_ref();
        let is_subject = match &self.subject {
            Subject::Name(name) => machine.is_some_and(|it| it.name().eq_ignore_ascii_case(name)),
            Subject::User(user) => {
                machine.and_then(Machine::user).is_some_and(|it| it.eq_ignore_ascii_case(user))
            }
            Subject::Tag(tag) => {
                machine.is_some_and(|it| it.tags().iter().any(|it| it.eq_ignore_ascii_case(tag)))
            }
            Subject::KeyStart(start) => who.key.is_some_and(|key| key.to_string().starts_with(start)),
            Subject::Key(key) => who.key == Some(*key),
            Subject::Ip(ip) => who.ip == Some(*ip),
        };
        is_subject && self.tenant.as_deref().is_none_or(|tenant| who.tenant.as_deref() == Some(tenant))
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
        };
        let matches = |text: &str| text.parse::<Selector>().unwrap().matches(&who);
        let keys = [key.to_string(), key_text(key.as_bytes()), format!("lab/{}", key_text(key.as_bytes()))];
        assert!(keys.iter().all(|text| matches(text)));
        assert!(
            [" laptop", "FD00::1", "lab/LAPTOP", "user:Ann@example.com", "tag:ci", "nodekey:FFFFFFFF"]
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
