use std::str::FromStr;

use relayd_common::limits::mesh::{KEYS, PEERS};
use relayd_dial::{Pin, ServerUrl, Trust};
use relayd_wire::derp::MeshKey;

use super::settings::Settings;
use crate::Error;
use crate::api::invalid;

pub(crate) struct MeshOptions {
    /// The first is shown where it is taken, and all are accepted.
    pub keys: Vec<MeshKey>,
    pub peers: Vec<MeshPeer>,
}

impl MeshOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        let lines =
            settings.mesh_key.iter().flat_map(|text| text.lines()).filter(|line| !line.trim().is_empty());
        // An empty file is a fault, and not an empty list.
        let empty = settings.mesh_key.as_deref().filter(|text| text.trim().is_empty());
        let keys: Result<Vec<_>, _> = lines.chain(empty).map(str::parse).collect();
        let keys = keys.map_err(|cause| invalid(format!("{cause}: make one with `openssl rand -hex 32`")))?;
        if keys.len() > KEYS {
            return Err(invalid(format!(
                "there are {} mesh keys: list at most {KEYS}, the newest first",
                keys.len()
            )));
        }
        if settings.mesh_with.len() > PEERS {
            return Err(invalid(format!(
                "too many mesh peers: list at most {PEERS}, or one name with many addresses"
            )));
        }
        if !settings.mesh_with.is_empty() && settings.mesh_key.is_none() {
            return Err(invalid(
                "a mesh needs a key: make one with `openssl rand -hex 32` and give it to every server",
            ));
        }
        let parse =
            |text: &String| text.parse().map_err(|cause| invalid(format!("the mesh peer {text:?}: {cause}")));
        Ok(Self { keys, peers: settings.mesh_with.iter().map(parse).collect::<Result<_, _>>()? })
    }
}

/// One configured peer: `[https://|http://]HOST[:PORT][/DIAL_HOST][#PIN]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MeshPeer {
    pub url: ServerUrl,
    /// The name to look up. The URL's host is the one that the certificate must have.
    pub dial_host: String,
    pub trust: Trust,
}

impl MeshPeer {
    /// Whether both are dialled at the same place, whatever they are trusted by.
    pub fn is_at(&self, other: &Self) -> bool {
        (&self.dial_host, self.url.port, self.url.tls) == (&other.dial_host, other.url.port, other.url.tls)
    }
}

impl FromStr for MeshPeer {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, pin) =
            text.trim().split_once('#').map_or((text.trim(), None), |(text, pin)| (text, Some(pin)));
        let (scheme, rest) = text.split_once("://").unwrap_or(("https", text));
        let (authority, dial_host) = rest.split_once('/').unwrap_or((rest, ""));
        let url: ServerUrl = format!("{scheme}://{authority}").parse().map_err(|error| format!("{error}"))?;
        // A URL's own path is not a host to dial.
        let dial_host =
            if dial_host.is_empty() || (dial_host == "derp" && text != rest) { &url.host } else { dial_host };
        if dial_host.contains('/') {
            return Err("it has too many parts. Write HOST[:PORT], or HOST[:PORT]/DIAL_HOST.".into());
        }
        let trust = match pin.map(str::parse::<Pin>) {
            Some(_) if !url.tls => {
                return Err("an http:// peer shows no certificate to pin. Use https://.".into());
            }
            Some(pin) => Trust::Pin(pin.map_err(|error| error.to_string())?),
            None => Trust::Roots { ca_file: None },
        };
        Ok(Self { dial_host: dial_host.trim_matches(['[', ']']).to_owned(), url, trust })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_derpers_forms_and_urls() {
        for (text, url, dial_host) in [
            ("a.example", "https://a.example", "a.example"),
            (" a.example:8443/10.0.0.2 ", "https://a.example:8443", "10.0.0.2"),
            ("a.example/derp", "https://a.example", "derp"),
            ("http://[::1]:3340/derp", "http://[::1]:3340", "::1"),
        ] {
            let peer: MeshPeer = text.parse().unwrap();
            assert_eq!((peer.url.to_string().as_str(), peer.dial_host.as_str()), (url, dial_host));
        }
        let pin = format!("sha256-raw:{}", "ab".repeat(32));
        assert_eq!(
            format!("a.example#{pin}").parse::<MeshPeer>().unwrap().trust,
            Trust::Pin(pin.parse().unwrap())
        );
        for wrong in ["", "a/b/c", "a.example#ab", &format!("http://a#{pin}")] {
            assert!(wrong.parse::<MeshPeer>().is_err(), "{wrong}");
        }
    }
}
