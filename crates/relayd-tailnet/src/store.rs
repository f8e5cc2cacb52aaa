//! The keys and the netmap, stored so that the node survives a restart.

use std::borrow::Cow;
use std::collections::BTreeMap;

use relayd_wire::key::SecretKey;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::netmap::Contents;

const KEYS: &str = "keys.json";
const NETMAP: &str = "netmap.json";
const VERSION: u32 = 1;

/// Where a tailnet's files live. Both calls may block, and a write is atomic.
pub trait Store: Send + Sync {
    fn read(&self, name: &str) -> Result<Option<String>, String>;
    fn write(&self, name: &str, text: &str) -> Result<(), String>;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    #[serde(with = "secret")]
    pub machine: SecretKey,
    #[serde(with = "secret")]
    pub node: SecretKey,
    /// Clients seal their requests to this. Because it is kept, they can allocate again at once after a
    /// restart, even while the control server is down.
    #[serde(with = "secret")]
    pub disco: SecretKey,
    /// The control server has accepted `node`.
    pub registered: bool,
    /// The key that is to replace an expired `node`. It is stored before it is sent to the control server.
    #[serde(default, skip_serializing_if = "Option::is_none", with = "optional_secret")]
    pub successor: Option<SecretKey>,
    /// The hash of the auth key with which the node was last a member. That key cannot rejoin after a deletion.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub auth_key_fingerprint: Option<String>,
}

/// Each control server has keys of its own, so a mistyped URL loses nothing.
#[derive(Serialize, Deserialize)]
struct KeysFile {
    version: u32,
    servers: BTreeMap<String, Keys>,
}

#[derive(Serialize, Deserialize)]
struct NetmapFile<'a> {
    version: u32,
    control_url: Cow<'a, str>,
    netmap: Cow<'a, Contents>,
}

mod secret {
    use serde::{Deserialize, Deserializer, Serializer};

    use super::SecretKey;

    pub fn serialize<S: Serializer>(key: &SecretKey, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&key.expose_text())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SecretKey, D::Error> {
        String::deserialize(from)?.parse().map_err(serde::de::Error::custom)
    }
}

mod optional_secret {
    use serde::{Deserializer, Serialize, Serializer};

    use super::SecretKey;

    pub fn serialize<S: Serializer>(key: &Option<SecretKey>, to: S) -> Result<S::Ok, S::Error> {
        key.as_ref().map(SecretKey::expose_text).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<SecretKey>, D::Error> {
        super::secret::deserialize(from).map(Some)
    }
}

fn read<T: DeserializeOwned>(store: &dyn Store, name: &str, fix: &str) -> Result<Option<T>, String> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let Some(text) = store.read(name)? else { return Ok(None) };
    // The parser's own message may quote a key.
    let damaged = |error: serde_json::Error| {
        format!("{name} is damaged at line {}, column {}. {fix}", error.line(), error.column())
    };
    match serde_json::from_str::<Header>(&text).map_err(damaged)?.version {
        VERSION => serde_json::from_str(&text).map(Some).map_err(damaged),
        other => Err(format!("{name} has format {other}, and this relayd reads format {VERSION}. {fix}")),
    }
}

fn write(store: &dyn Store, name: &str, file: &impl Serialize) -> Result<(), String> {
    store.write(name, &serde_json::to_string(file).map_err(|error| error.to_string())?)
}

fn read_keys(store: &dyn Store) -> Result<BTreeMap<String, Keys>, String> {
    let fix = "Restore it from a backup, or remove it to join the tailnet as a new node.";
    Ok(read::<KeysFile>(store, KEYS, fix)?.map(|file| file.servers).unwrap_or_default())
}

impl Keys {
    pub fn generate() -> Self {
        let [machine, node, disco] = [(); 3].map(|()| SecretKey::generate());
        Self { machine, node, disco, registered: false, successor: None, auth_key_fingerprint: None }
    }

    pub fn load_or_create(store: &dyn Store, url: &str) -> Result<Self, String> {
        let mut servers = read_keys(store)?;
        if let Some(keys) = servers.remove(url) {
            return Ok(keys);
        }
        if let Some((other, _)) = servers.iter().find(|(_, keys)| keys.registered) {
            tracing::warn!("joining {url} as a new node; the keys for {other:?} are kept in {KEYS}");
        }
        let keys = Self::generate();
        keys.save(store, url).map(|()| keys)
    }

    pub fn save(&self, store: &dyn Store, url: &str) -> Result<(), String> {
        let mut servers = read_keys(store)?;
        servers.insert(url.to_owned(), self.clone());
        write(store, KEYS, &KeysFile { version: VERSION, servers })
    }
}

pub fn load_netmap(store: &dyn Store, url: &str) -> Result<Contents, String> {
    let file = read::<NetmapFile>(store, NETMAP, "The next netmap from the control server replaces it.")?;
    Ok(file.filter(|file| file.control_url == url).map(|file| file.netmap.into_owned()).unwrap_or_default())
}

pub fn save_netmap(store: &dyn Store, url: &str, contents: &Contents) -> Result<(), String> {
    write(
        store,
        NETMAP,
        &NetmapFile { version: VERSION, control_url: url.into(), netmap: Cow::Borrowed(contents) },
    )
}
