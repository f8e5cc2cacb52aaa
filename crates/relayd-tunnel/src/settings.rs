//! The flags and the config file, merged and checked. A flag beats the file, and adds to its peers and offers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use relayd_client::{Builder, Client, NodeKey, Relay, SecretKey};
use relayd_command::config::{resolve, spelling, syntax_fix};
use relayd_command::key_file;
use relayd_common::limits::operator::CONFIG_FILE_BYTES;
use relayd_dial::{ServerUrl, https_proxy_for};
use serde::{Deserialize, Deserializer, Serialize};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::peers::{self, Peer};

pub const CONFIG_FILE: &str = "tunnel.toml";

#[derive(Debug, Args)]
#[command(next_help_heading = "Tunnel options")]
pub struct Flags {
    #[arg(
        value_name = "URL[#PIN]",
        help = "The relay, or any DERP server, as https://HOST[:PORT]; several may follow"
    )]
    urls: Vec<String>,

    /// The tunnel's config file [default without a URL: /etc/relayd/tunnel.toml for root, else in ~/.config/relayd]
    #[arg(long, global = true, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// This host's private key, from `keygen`
    #[arg(long, global = true, value_name = "FILE")]
    key: Option<PathBuf>,

    /// A peer's public key, and the local UDP address that stands for it; may be repeated
    // It is checked later, because a parser's error here would repeat a private key pasted by mistake.
    #[arg(long, value_name = "KEY=ADDR")]
    peer: Vec<String>,

    /// Where a peer's datagrams go until something local has sent to it, such as WireGuard's ListenPort
    #[arg(long, value_name = "IP:PORT")]
    to: Option<SocketAddr>,

    /// The way out [default: auto]
    #[arg(long, global = true, ignore_case = true)]
    pub transport: Option<Transport>,

    /// Trust only this certificate: the sha256-raw:... of the relay's DERP map entry
    #[arg(long, global = true, conflicts_with = "ca_file")]
    pin: Option<String>,

    /// Also trust the PEM certificates in this file
    #[arg(long, global = true, value_name = "FILE")]
    pub ca_file: Option<PathBuf>,

    /// Reach the relay through this HTTP proxy [default: HTTPS_PROXY, unless NO_PROXY names the relay]
    #[arg(long, global = true, value_name = "URL")]
    pub http_proxy: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Whichever delivers more
    #[default]
    Auto,
    /// UDP whenever it gets through
    Udp,
    /// Only the connection to the relay
    Tls,
}

#[derive(Debug, Args)]
pub struct OfferFlags {
    /// The port, on 127.0.0.1 unless an address is given
    #[arg(value_name = "[IP:]PORT", value_parser = local_address)]
    address: SocketAddr,

    /// A key or a name that may reach it; may be repeated
    #[arg(long, value_name = "PEER", required = true)]
    allow: Vec<String>,
}

/// A bare port is on loopback.
pub fn local_address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = |port: u16| (Ipv4Addr::LOCALHOST, port).into();
    text.trim()
        .parse()
        .map(on_loopback)
        .or_else(|_| text.trim().parse())
        .map_err(|_| "expected PORT or IP:PORT")
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    pub key: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub to: Option<SocketAddr>,
    pub transport: Transport,
    pub http_proxy: Option<String>,
    pub members: Option<Membership>,
    pub relay: Vec<RelayTable>,
    #[serde(skip_serializing)]
    pub peer: Vec<peers::Table>,
    #[serde(skip_serializing)]
    pub offer: Vec<Offer>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct RelayTable {
    pub url: String,
    pub pin: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub address: Option<IpAddr>,
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Membership {
    /// The key of the relay that invited this host.
    pub server: NodeKey,
    /// WireGuard's.
    pub interface: String,
    /// The member that carries the default route.
    pub exit: Option<String>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offer {
    #[serde(deserialize_with = "port_or_address")]
    pub address: SocketAddr,
    pub allow: Vec<String>,
}

pub struct Settings {
    pub login: Login,
    pub has_file: bool,
    pub state_dir: PathBuf,
    pub control_file: PathBuf,
    pub to: Option<SocketAddr>,
    pub peers: Vec<Peer>,
    pub offers: Vec<Offer>,
    pub members: Option<Membership>,
}

/// What a client is started with.
#[derive(Clone)]
pub struct Login {
    pub key: SecretKey,
    pub relays: Vec<Relay>,
    pub transport: Transport,
}

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        (self.key.public_key(), &self.relays, self.transport)
            == (other.key.public_key(), &other.relays, other.transport)
    }
}

impl Login {
    pub fn start(&self) -> Result<Client, String> {
        let mut relays = self.relays.iter().cloned();
        let first =
            relays.next().ok_or("there is no relay; give its URL, or a [[relay]] table in the config")?;
        let builder = relays.fold(Builder::new(first, self.key.clone()), Builder::relay);
        let builder = builder.udp(self.transport != Transport::Tls).steer(self.transport == Transport::Auto);
        builder.start().map_err(|error| error.to_string())
    }
}

impl RelayTable {
    /// From `URL[#PIN]`.
    pub fn of(text: &str) -> Self {
        let (url, pin) = text.split_once('#').map_or((text, None), |(url, pin)| (url, Some(pin.to_owned())));
        Self { url: url.to_owned(), pin, ..Self::default() }
    }

    pub fn relay(&self, http_proxy: Option<&str>) -> Result<Relay, String> {
        let url = self.url.parse::<ServerUrl>().map_err(|error| error.to_string())?;
        let proxy = http_proxy.map(str::to_owned).or_else(|| https_proxy_for(&url.host, url.port));
        let relay = self.pin.as_deref().into_iter().fold(Relay::new(&self.url), Relay::pin);
        let relay = self.ca_file.iter().fold(relay, Relay::ca_file);
        let relay = self.address.into_iter().fold(relay, Relay::address);
        Ok(proxy.as_deref().into_iter().fold(relay, Relay::http_proxy))
    }
}

pub fn is_root() -> bool {
    #[cfg(unix)]
    return nix::unistd::geteuid().is_root();
    #[cfg(not(unix))]
    false
}

pub fn config_directory() -> PathBuf {
    let named = ["XDG_CONFIG_HOME", "APPDATA"]
        .into_iter()
        .filter_map(std::env::var_os)
        .find(|value| !value.is_empty());
    let own = named.map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".config")));
    own.filter(|_| !is_root()).unwrap_or("/etc".into()).join("relayd")
}

/// Gives keys and choices one spelling, and makes a list of a single item. The error is a key that is then there twice.
fn tidy(table: &mut DeTable<'_>) -> Result<(), String> {
    for (key, mut value) in std::mem::take(table) {
        let (name, span) = (spelling(key.get_ref()), value.span());
        if ["relay", "peer", "offer", "allow"].contains(&&*name) && !value.get_ref().is_array() {
            value = Spanned::new(span, DeValue::Array(FromIterator::from_iter([value])));
        }
        match value.get_mut() {
            DeValue::String(choice) if name == "transport" => *choice = choice.trim().to_lowercase().into(),
            DeValue::String(text) => *text = text.trim().to_owned().into(),
            DeValue::Table(inner) => tidy(inner)?,
            DeValue::Array(items) => {
                for item in items.iter_mut() {
                    if let DeValue::Table(inner) = item.get_mut() {
                        tidy(inner)?;
                    }
                }
            }
            _ => {}
        }
        if table.insert(Spanned::new(key.span(), name.clone().into()), value).is_some() {
            return Err(name);
        }
    }
    Ok(())
}

fn port_or_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    local_address(&value.as_str().map_or_else(|| value.to_string(), String::from))
        .map_err(serde::de::Error::custom)
}

impl Config {
    /// An error quotes no line, since one may hold a proxy's password.
    fn parse(text: &str, path: &Path) -> Result<Self, String> {
        let at = |error: &toml::de::Error| {
            let offset = error.span().map_or(0, |span| span.start);
            let line = text.get(..offset).unwrap_or_default().matches('\n').count() + 1;
            (format!("{}, line {line}: {}", path.display(), error.message().trim()), offset)
        };
        let mut root = DeTable::parse(text)
            .map_err(|error| at(&error))
            .map_err(|(fault, offset)| format!("{fault}; {}", syntax_fix(text, offset)))?;
        tidy(root.get_mut()).map_err(|key| format!("{} has {key} twice; keep one", path.display()))?;
        let mut config =
            Self::deserialize(toml::de::Deserializer::from(root)).map_err(|error| at(&error).0)?;
        let files = config.relay.iter_mut().map(|relay| &mut relay.ca_file);
        for named in files.chain([&mut config.key, &mut config.state_dir]).flatten() {
            *named = resolve(named, path.parent().unwrap_or(Path::new("")));
        }
        Ok(config)
    }

    /// The key's file, and the directory of the state.
    fn places(&self) -> Result<(&Path, &Path), String> {
        let key = self
            .key
            .as_deref()
            .ok_or("this host has no key; give --key, or key in the config. `keygen FILE` makes one")?;
        Ok((key, self.state_dir.as_deref().or(key.parent()).unwrap_or(Path::new(""))))
    }

    fn control_file(&self) -> Result<PathBuf, String> {
        let (key, state) = self.places()?;
        Ok(state.join(key.file_name().unwrap_or_default()).with_added_extension("control"))
    }
}

impl Flags {
    fn config_file(&self) -> Option<PathBuf> {
        let default =
            || (self.urls.is_empty() && self.key.is_none()).then(|| config_directory().join(CONFIG_FILE));
        self.config.clone().or_else(default)
    }

    fn merged(&self) -> Result<Config, String> {
        let mut config = match self.config_file() {
            Some(path) if self.config.is_none() && matches!(path.try_exists(), Ok(false)) => {
                let path = path.display();
                return Err(format!(
                    "there is no {path}; `join` an invitation, or give --config, or a relay's URL and --key"
                ));
            }
            Some(path) => Config::parse(&relayd_common::text::read(&path, CONFIG_FILE_BYTES)?, &path)?,
            None => Config::default(),
        };
        if !self.urls.is_empty() {
            config.relay = self.urls.iter().map(|url| RelayTable::of(url)).collect();
        }
        // These two are for the relays that do not say whom to trust.
        for relay in config.relay.iter_mut().filter(|relay| relay.pin.is_none() && relay.ca_file.is_none()) {
            (relay.pin, relay.ca_file) = (self.pin.clone(), self.ca_file.clone());
        }
        config.key = self.key.clone().or(config.key);
        config.to = self.to.or(config.to);
        config.transport = self.transport.unwrap_or(config.transport);
        config.http_proxy = self.http_proxy.clone().or(config.http_proxy);
        Ok(config)
    }

    pub fn control_file(&self) -> Result<PathBuf, String> {
        self.merged()?.control_file()
    }

    pub fn settings_with(&self, offer: Option<&OfferFlags>) -> Result<Settings, String> {
        let config = self.merged()?;
        let relays = config
            .relay
            .iter()
            .map(|table| table.relay(config.http_proxy.as_deref()))
            .collect::<Result<_, _>>()?;
        let (key, state_dir) = config.places()?;
        let login = Login { key: key_file::read(key)?, relays, transport: config.transport };
        let peers = peers::parse(&config.peer, &self.peer, login.key.public_key(), config.to)?;
        let mut offers = config.offer.clone();
        offers.extend(offer.map(|offer| Offer { address: offer.address, allow: offer.allow.clone() }));
        for (place, Offer { address, allow }) in offers.iter().enumerate() {
            if address.port() == 0
                || offers[..place].iter().any(|other| other.address.port() == address.port())
            {
                return Err(format!(
                    "the offer of {address} needs a port of its own, since peers ask for it by that"
                ));
            }
            // A member may join later.
            for who in
                allow.iter().filter(|who| config.members.is_none() || !relayd_wire::members::is_name(who))
            {
                peers::find(&peers, who).map_err(|problem| format!("the offer of {address}: {problem}"))?;
            }
        }
        if let Some(Membership { interface, .. }) = &config.members {
            check_interface(interface)?;
            config
                .to
                .ok_or("[members] needs `to`, which is WireGuard's ListenPort, such as 127.0.0.1:27700")?;
        }
        Ok(Settings {
            login,
            has_file: self.config_file().is_some(),
            state_dir: state_dir.to_owned(),
            control_file: config.control_file()?,
            to: config.to,
            peers,
            offers,
            members: config.members,
        })
    }
}

fn check_interface(name: &str) -> Result<(), String> {
    let is_sound = |c: char| c.is_ascii_alphanumeric() || "_=+.-".contains(c);
    if (1..=15).contains(&name.len()) && name.chars().all(is_sound) && !name.starts_with('-') {
        return Ok(());
    }
    Err(format!("{name:?} is not the name of a WireGuard interface; write one such as relayd0"))
}

impl Settings {
    pub fn with_work(self) -> Result<Self, String> {
        if self.peers.is_empty() && self.offers.is_empty() && self.members.is_none() {
            return Err("the tunnel has nothing to carry; give --peer, or a [[peer]] or an [[offer]] table in the config".into());
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_config_is_read_as_people_write_it() {
        let parse = |text| Config::parse(text, Path::new("/etc/t.toml"));
        let text = "Key = '~/a.key '\nSTATE_DIR = 's'\ntransport = 'Tls'\n[Relay]\nURL = 'https://a'\n[offer]\naddress = 2222\nallow = 'b'";
        let Config { key, state_dir, transport, relay, offer, .. } = parse(text).unwrap();
        assert_eq!(
            (key, state_dir),
            (std::env::home_dir().map(|home| home.join("a.key")), Some("/etc/s".into()))
        );
        assert_eq!((transport, &*relay[0].url), (Transport::Tls, "https://a"));
        assert_eq!(
            (offer[0].address.to_string(), &offer[0].allow[..]),
            ("127.0.0.1:2222".into(), &["b".to_owned()][..])
        );
        for (wrong, words) in
            [("key\u{a0}= 'a'", "U+00A0"), ("key = 'a'\nKEY = 'b'", "twice"), ("\nkye = 'a'", "line 2")]
        {
            assert!(parse(wrong).err().unwrap().contains(words), "{wrong}");
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn tunnel_configs() {
        let seed = "key = 'k'\nhttp-proxy = 'me:sesame@p'\n[[relay]]\nurl = 'https://a'\n[[offer]]\naddress = '[::1]:1'\nallow = ['b']";
        relayd_fuzz::text(&[seed], |text| match Config::parse(text, Path::new("/etc/t.toml")) {
            Ok(config) => assert!(config.key.is_none_or(|key| key.is_absolute())),
            Err(problem) => assert!(problem.starts_with("/etc/t.toml, line ")),
        });
    }
}
