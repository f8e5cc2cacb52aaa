use std::str::FromStr;

use relayd_dial::{Pin, ServerUrl, Trust};

/// One configured peer: `[https://|http://]HOST[:PORT][/DIAL_HOST][#PIN]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Peer {
    pub url: ServerUrl,
    /// The name to look up. The URL's host is the one that the certificate must have.
    pub dial_host: String,
    pub trust: Trust,
}

impl FromStr for Peer {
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
            let peer: Peer = text.parse().unwrap();
            assert_eq!((peer.url.to_string().as_str(), peer.dial_host.as_str()), (url, dial_host));
        }
        let pin = format!("sha256-raw:{}", "ab".repeat(32));
        assert_eq!(
            format!("a.example#{pin}").parse::<Peer>().unwrap().trust,
            Trust::Pin(pin.parse().unwrap())
        );
        for wrong in ["", "a/b/c", "a.example#ab", &format!("http://a#{pin}")] {
            assert!(wrong.parse::<Peer>().is_err(), "{wrong}");
        }
    }
}
