//! A file of node keys: on each line a key, and after it any of a tenant, `name=`, `user=` and tags.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use relayd_common::limits::admission::{KEYS_FILE_BYTES, TENANT_BYTES};
use relayd_common::{tenant, text};

use crate::{Machine, NodeKey};

type Tenant = Option<Arc<str>>;

pub(super) struct KeysFile {
    path: PathBuf,
    /// With the number of the key's line.
    keys: HashMap<NodeKey, (Tenant, usize)>,
    machines: HashMap<NodeKey, Machine>,
}

impl KeysFile {
    pub fn read(path: &Path) -> Result<Self, String> {
        let file = Self::parse(path, &text::read(path, KEYS_FILE_BYTES)?)?;
        if file.keys.is_empty() {
            tracing::warn!("{} lists no key, so it admits nobody", path.display());
        }
        Ok(file)
    }

    /// An error never quotes the line, which may be a private key pasted by mistake.
    fn parse(path: &Path, text: &str) -> Result<Self, String> {
        let mut keys = HashMap::new();
        let mut machines = HashMap::new();
        for (line, number) in text.lines().zip(1..) {
            let at = |problem| format!("{}, line {number}: {problem}", path.display());
            let Some((key, tenant, machine)) = parse_line(line).map_err(at)? else { continue };
            machines.extend(machine.map(|machine| (key, machine)));
            let (first_tenant, first) = keys.entry(key).or_insert_with(|| (tenant.clone(), number));
            if *first_tenant != tenant {
                return Err(at(format!("line {first} gives this key another tenant; keep one")));
            }
        }
        Ok(Self { path: path.into(), keys, machines })
    }

    pub fn machine(&self, key: &NodeKey) -> Option<Machine> {
        self.machines.get(key).cloned()
    }

    pub fn entry(&self, key: &NodeKey) -> Option<Tenant> {
        self.keys.get(key).map(|(tenant, _)| tenant.clone())
    }
}

impl fmt::Display for KeysFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the file {} (keys: {})", self.path.display(), self.keys.len())
    }
}

fn parse_line(line: &str) -> Result<Option<(NodeKey, Tenant, Option<Machine>)>, String> {
    // What spreadsheets, JSON output and joined files leave around a field.
    let separates =
        |c: char| c.is_whitespace() || relayd_common::text::is_invisible(c) || ",;\"'“”‘’".contains(c);
    let mut fields =
        line.split('#').next().unwrap_or_default().split(separates).filter(|field| !field.is_empty());
    let Some(key) = fields.next() else { return Ok(None) };
    let key: Result<NodeKey, _> = key.parse().or_else(|_| format!("nodekey:{key}").parse());
    let key = key.map_err(|error| format!("{error}, or a comment that starts with #"))?;
    let (mut tenant, mut name, mut user) = (None, None, None);
    let mut tags = Vec::new();
    for field in fields {
        let is_sound = match field.split_once('=') {
            Some(("name", value)) => !value.is_empty() && name.replace(value).is_none(),
            Some(("user", value)) => !value.is_empty() && user.replace(value).is_none(),
            None if field.starts_with("tag:") => {
                tags.push(field.to_owned());
                true
            }
            _ => tenant::is_name(field) && !is_bare_key(field) && tenant.replace(field).is_none(),
        };
        if !is_sound {
            return Err(format!(
                "only one tenant of up to {TENANT_BYTES} letters, digits, - or _, one name=NAME, one user=LOGIN and \
                 tag:TAG may follow the key; give each key its own line, and start a comment with #"
            ));
        }
    }
    let is_described = name.or(user).is_some() || !tags.is_empty();
    let machine = is_described.then(|| Machine::new(name.unwrap_or(&key.to_string()), user, &tags));
    Ok(Some((key, tenant.map(Arc::from), machine)))
}

fn is_bare_key(text: &str) -> bool {
    format!("nodekey:{text}").parse::<NodeKey>().is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const KEY: NodeKey = NodeKey::from_bytes([0xab; 32]);

    #[test]
    fn reads_files_as_people_save_them() {
        let (file, bare) = (tempfile::NamedTempFile::new().unwrap(), "ab".repeat(32));
        let utf16 = format!("\u{feff}{KEY}\tLab\r\n").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for (saved, tenant) in [
            (format!("# staff\n\n  {KEY}  # a laptop\n{KEY}").into_bytes(), None),
            (format!("\u{feff}{}\u{a0}Lab\r\n", KEY.to_string().to_uppercase()).into_bytes(), Some("Lab")),
            (format!("#\r\"{bare}\";\"Lab\";\r;;\r").into_bytes(), Some("Lab")),
            (utf16, Some("Lab")),
        ] {
            std::fs::write(&file, saved).unwrap();
            let keys = KeysFile::read(file.path()).unwrap();
            assert_eq!((keys.keys.len(), keys.entry(&KEY)), (1, Some(tenant.map(Arc::from))));
        }
    }

    #[test]
    fn an_error_names_the_line_and_quotes_none_of_it() {
        let bare = "cd".repeat(32);
        for (second, fix) in [
            (format!("privkey:{bare}"), "\"nodekey:\" followed by 64"),
            (format!("nodekey:{}", &bare[1..]), "\"nodekey:\" followed by 64"),
            (format!("{bare} my laptop"), "start a comment with #"),
            (format!("{bare} {bare}"), "its own line"),
            (format!("{KEY} lab"), "line 1 gives this key another tenant"),
        ] {
            let message = KeysFile::parse(Path::new("keys"), &format!("{KEY}\n{second}")).err().unwrap();
            assert!(message.starts_with("keys, line 2: ") && message.contains(fix), "{message}");
            assert!(!message.contains("cdcd"), "{message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_key_is_listed_only_if_it_is_no_comment(before in "[ #,\"é\t]{0,4}", after in "[ #,aé]{0,5}") {
            if let Ok(file) = KeysFile::parse(Path::new("keys"), &format!("{before}{KEY}{after}")) {
                prop_assert_eq!(file.entry(&KEY).is_some(), !before.contains('#'));
            }
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn keys_files() {
        relayd_fuzz::text(
            &[&format!("# staff\n\"nodekey:{0}\", lab # one\n{0};lab\n", "ab".repeat(32))],
            |text| match KeysFile::parse(Path::new("keys"), text) {
                Ok(file) => assert!(
                    file.keys.values().flat_map(|(tenant, _)| tenant).all(|name| tenant::is_name(name))
                ),
                Err(problem) => assert!(problem.starts_with("keys, line ")),
            },
        );
    }
}
