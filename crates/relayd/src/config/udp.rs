//! The options of the UDP services.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use relayd_common::limits::udp::MAX_ADVERTISED;
use relayd_common::limits::wireguard::{FORWARDS, MEMBERS};
use relayd_wire::key::KEY_LEN;
use relayd_wire::wireguard::parse_key;

use super::settings::{ForwardSetting, Settings};
use crate::api::invalid;
use crate::{Error, Machine};

#[derive(Clone, PartialEq)]
pub(crate) struct ForwardOptions {
    pub listen: SocketAddr,
    /// A valid `host:port`.
    pub target: String,
    pub any_udp: bool,
}

impl ForwardOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Vec<Self>, Error> {
        if settings.forwards.len() > FORWARDS {
            return Err(invalid(format!("too many forwarded ports: configure at most {FORWARDS}")));
        }
        let parse = |&ForwardSetting { listen, ref target, any_udp }: &ForwardSetting| {
            let target = target.trim();
            split(target).map(|_| Self { listen, target: target.into(), any_udp }).map_err(|cause| {
                let fix = "write HOST:PORT, such as home.example.com:51820 or [2001:db8::7]:51820";
                invalid(format!("cannot forward to {target:?}: {cause}; {fix}"))
            })
        };
        settings.forwards.iter().map(parse).collect()
    }
}

pub(crate) struct HubOptions {
    pub listen: SocketAddr,
    pub members: Vec<Member>,
}

#[derive(Clone)]
pub(crate) struct Member {
    pub machine: Option<Machine>,
    pub key: [u8; KEY_LEN],
    pub group: String,
}

impl HubOptions {
    pub fn parse(settings: &Settings) -> Result<Option<Self>, Error> {
        if settings.hub.is_some() == settings.hub_members.is_empty() {
            return Err(invalid(
                "a WireGuard hub needs both an address (wireguard-hub) and members (wireguard-peer)",
            ));
        }
        let members = parse_members(&settings.hub_members)?;
        Ok(settings.hub.map(|listen| Self { listen, members }))
    }
}

/// Reads pairs of a group and a public key. A key that its group lists twice counts once.
fn parse_members(configured: &[(String, String)]) -> Result<Vec<Member>, Error> {
    if configured.len() > MEMBERS {
        return Err(invalid(format!("too many WireGuard peers: a hub has at most {MEMBERS}")));
    }
    let mut groups = BTreeMap::<&str, (usize, usize)>::new();
    let mut numbers = BTreeMap::new();
    let mut members = Vec::new();
    for (group, text) in configured {
        let next = groups.len();
        let (number, count) = groups.entry(group).or_insert((next, 0));
        *count += 1;
        // Base64 has `=` only at its end.
        let named =
            text.split_once('=').filter(|(_, key)| parse_key(text).is_err() && parse_key(key).is_ok());
        let machine = named.map(|(name, _)| Machine::new(name.trim(), None, &[]));
        let text = named.map_or(text.as_str(), |(_, key)| key);
        let key = parse_key(text)
            .map_err(|cause| invalid(format!("WireGuard peer {count} of the group {group:?}: {cause}")))?;
        match numbers.insert(key, *number) {
            None => members.push(Member { machine, key, group: group.clone() }),
            Some(earlier) if earlier == *number => {}
            Some(_) => {
                let key = text.trim();
                return Err(invalid(format!("the WireGuard peer {key} is in two groups: keep it in one")));
            }
        }
    }
    Ok(members)
}

pub(crate) struct PeerRelayOptions {
    pub listen: SocketAddr,
    /// If it is empty the relay finds its addresses by itself.
    pub advertise: Vec<HostAndPort>,
}

impl PeerRelayOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(listen) = settings.peer_relay else { return Ok(None) };
        let entries = settings.advertise.len();
        if entries > MAX_ADVERTISED {
            return Err(invalid(format!("advertise has {entries} entries; keep at most {MAX_ADVERTISED}")));
        }
        let advertise =
            settings.advertise.iter().map(|entry| parse_advertised(entry)).collect::<Result<_, _>>()?;
        Ok(Some(Self { listen, advertise }))
    }
}

pub(crate) fn parse_advertised(entry: &str) -> Result<HostAndPort, Error> {
    split(entry).map_err(|cause| {
        let fix = "give the HOST:PORT that clients send to, such as 203.0.113.7:7777 or [2001:db8::7]:7777";
        invalid(format!("cannot advertise {entry:?}: {cause}; {fix}"))
    })
}

/// A place to send datagrams to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostAndPort {
    /// A DNS name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

/// Asks no DNS. The error is the cause, for a longer message.
pub(super) fn split(text: &str) -> Result<HostAndPort, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').ok_or("it has no port")?;
    let port = port.parse().ok().filter(|&port| port != 0).ok_or("it has no port from 1 to 65535")?;
    match text.trim().parse::<SocketAddr>() {
        Ok(address) if address.ip().to_canonical().is_unspecified() => Err("nothing can be sent there"),
        Ok(address) => Ok(HostAndPort { host: address.ip().to_string(), port }),
        Err(_) if is_dns_name(host) => Ok(HostAndPort { host: host.to_owned(), port }),
        Err(_) => Err("its host is neither a DNS name nor an IP address"),
    }
}

/// A last label of digits is a mistyped IPv4 address.
fn is_dns_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let is_number = |label: &str| label.bytes().all(|c| c.is_ascii_digit());
    host.len() <= 253 && host.split('.').all(is_label) && !host.rsplit('.').next().is_some_and(is_number)
}
