//! derper's command line, in the syntax of Go's `flag` package.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use Kind::{Bool, Number, Text, Time, Whole};

use crate::values::amount;

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bool,
    Text,
    Whole,
    Number,
    Time,
}

/// The name, kind, default and meaning of each flag of derper, up to 1.106. An empty default may depend on the host.
const FLAGS: &[(&str, Kind, &str, &str)] = &[
    ("a", Text, ":443", "DERP's address; TLS if its port is 443 or -certmode is manual"),
    ("accept-connection-burst", Whole, "", "New TLS connections that may come at once"),
    ("accept-connection-limit", Number, "+Inf", "New TLS connections a second"),
    ("ace", Bool, "false", "Ignored: it proxies only for Tailscale's own fleet"),
    ("acme-eab-key", Text, "", "The external account's HMAC key, for -certmode gcp"),
    ("acme-eab-kid", Text, "", "The external account's key ID, for -certmode gcp"),
    ("acme-email", Text, "", "The ACME account's contact"),
    ("acme-ip-certs", Bool, "false", "Get a Let's Encrypt certificate for an IP -hostname"),
    ("bootstrap-dns-names", Text, "", "Names that /bootstrap-dns lists, with commas between"),
    ("c", Text, "", "The key file, made if missing; for root, /var/lib/derper/derper.key"),
    ("certdir", Text, "", "Where certificates are kept, if not ~/.cache/tailscale/derper-certs"),
    ("certmode", Text, "letsencrypt", "manual, letsencrypt or gcp"),
    ("derp", Bool, "true", "Serve DERP; false leaves the other pages up"),
    ("dev", Bool, "false", "Listen on :3340 with a new key, and read TAILSCALE_DERPER_MESH_KEY"),
    ("disallow-app-names", Text, "", "Refuse clients that give one of these app names, with commas between"),
    ("home", Text, "", "blank, or a URL to redirect / to"),
    ("hostname", Text, "derp.tailscale.com", "The name or IP address in the certificate"),
    ("http-port", Whole, "80", "The plain HTTP port beside TLS, or -1 for none"),
    ("mesh-psk-file", Text, "", "The mesh key's file, if not ~/keys/derp-mesh.key"),
    ("mesh-with", Text, "", "Mesh peers as HOST[:PORT][/DIAL_HOST], with commas between"),
    ("rate-config", Text, "", "A JSON file of rate limits, read again on SIGHUP"),
    ("secrets-cache-dir", Text, "", "Ignored: it goes with -secrets-url"),
    ("secrets-path-prefix", Text, "", "Ignored: it goes with -secrets-url"),
    ("secrets-url", Text, "", "Refused: it serves only Tailscale's own fleet"),
    ("socket", Text, "", "tailscaled's socket, for -verify-clients"),
    ("stun", Bool, "true", "Serve STUN on the IP address of -a"),
    ("stun-port", Whole, "3478", "STUN's port"),
    ("tcp-keepalive-time", Time, "10m", "How long a connection may be idle before TCP probes it"),
    ("tcp-save-syn", Bool, "false", "Ignored: it feeds a metric that relayd lacks"),
    ("tcp-user-timeout", Time, "15s", "How long bytes may go unacknowledged"),
    ("tcp-write-timeout", Time, "2s", "How long a client may accept no bytes; 0 is for ever"),
    ("unpublished-bootstrap-dns-names", Text, "", "Names given only on request, as NAME[/TXT_RECORD]"),
    ("verify-client-url", Text, "", "A URL that decides who is admitted"),
    ("verify-client-url-fail-open", Bool, "true", "Admit everyone while that URL cannot be reached"),
    ("verify-clients", Bool, "false", "Admit only the nodes that the local tailscaled knows"),
    ("version", Bool, "false", "Print the version and exit"),
];

pub fn usage() -> String {
    let mut text = "relayd in derper's place. It takes the flags of derper, up to 1.106:\n".to_owned();
    for (name, kind, default, meaning) in FLAGS {
        let value = if *kind == Bool { "" } else { " VALUE" };
        let default = if default.is_empty() { String::new() } else { format!(" [default: {default}]") };
        text += &format!("  -{name}{value}\n        {meaning}{default}\n");
    }
    text
}

/// The values are checked as they are parsed. Reads are recorded, so that unused flags can be reported.
#[derive(Default)]
pub struct Flags {
    given: BTreeMap<&'static str, String>,
    read: RefCell<BTreeSet<&'static str>>,
    pub wants_help: bool,
    /// The position of the first word that is no flag. Go reads nothing from there on.
    pub stray: Option<usize>,
}

impl Flags {
    pub fn parse(words: &[String]) -> Result<Self, String> {
        let mut flags = Self::default();
        let mut rest = words.iter().enumerate();
        while let Some((index, word)) = rest.next() {
            let Some(flag) =
                word.strip_prefix("--").or(word.strip_prefix('-')).filter(|flag| !flag.is_empty())
            else {
                let first = if word == "--" { index + 1 } else { index };
                flags.stray = (first < words.len()).then_some(first + 1);
                break;
            };
            let (name, attached) =
                flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            if name == "h" || name == "help" {
                flags.wants_help = true;
                break;
            }
            let Some(&(name, kind, ..)) = FLAGS.iter().find(|known| known.0 == name) else {
                return Err(format!("derper has no flag {:?}; -help lists them", format!("-{name}")));
            };
            let value = match attached {
                Some(value) => value,
                None if kind == Bool => "true",
                None => rest.next().ok_or_else(|| format!("-{name} needs a value"))?.1,
            };
            kind.check(value).map_err(|fix| format!("{value:?} is not valid for -{name}: {fix}"))?;
            flags.given.insert(name, value.to_owned());
        }
        Ok(flags)
    }

    pub fn is_given(&self, name: &str) -> bool {
        self.given.contains_key(name)
    }

    pub fn text(&self, name: &'static str) -> &str {
        self.read.borrow_mut().insert(name);
        self.given.get(name).map_or_else(|| default_of(name), String::as_str)
    }

    /// None if it is empty.
    pub fn optional(&self, name: &'static str) -> Option<&str> {
        Some(self.text(name)).filter(|text| !text.is_empty())
    }

    pub fn is_on(&self, name: &'static str) -> bool {
        boolean(self.text(name)) == Some(true)
    }

    pub fn whole(&self, name: &'static str) -> Option<i64> {
        whole(self.text(name))
    }

    /// None if it is negative.
    pub fn time(&self, name: &'static str) -> Option<Duration> {
        amount::parse(self.text(name)).ok()
    }

    /// The flags that ask for something and that nothing has read.
    pub fn unused(&self) -> Vec<&'static str> {
        let read = self.read.borrow();
        let unused =
            self.given.iter().filter(|(name, value)| !read.contains(*name) && *value != default_of(name));
        unused.map(|(name, _)| *name).collect()
    }
}

/// Whether it is one of derper's flags with a single dash, which relayd's own never have.
pub fn is_derpers(word: &str) -> bool {
    let name = word.strip_prefix('-').and_then(|flag| flag.split('=').next());
    FLAGS.iter().any(|flag| Some(flag.0) == name)
}

fn default_of(name: &str) -> &'static str {
    FLAGS.iter().find(|flag| flag.0 == name).map_or("", |flag| flag.2)
}

impl Kind {
    fn check(self, value: &str) -> Result<(), &'static str> {
        match self {
            Text => Ok(()),
            Bool => boolean(value).map(drop).ok_or("expected true or false"),
            Whole => whole(value).map(drop).ok_or("expected a whole number"),
            Number => value.parse::<f64>().map(drop).map_err(|_| "expected a number"),
            Time => amount::parse(value.strip_prefix('-').unwrap_or(value)).map(drop),
        }
    }
}

pub fn boolean(text: &str) -> Option<bool> {
    match text {
        "1" | "t" | "T" | "true" | "True" | "TRUE" => Some(true),
        "0" | "f" | "F" | "false" | "False" | "FALSE" => Some(false),
        _ => None,
    }
}

/// As in Go's source, a prefix chooses the base, and a leading 0 means octal.
fn whole(text: &str) -> Option<i64> {
    let text = text.to_ascii_lowercase().replace('_', "");
    let (sign, number) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)]
        .into_iter()
        .find_map(|(prefix, base)| Some((number.strip_prefix(prefix)?, base)));
    let (digits, base) = prefixed.unwrap_or((number, if number.starts_with('0') { 8 } else { 10 }));
    i64::from_str_radix(&format!("{sign}{digits}"), base).ok()
}

#[cfg(test)]
pub fn parse_line(line: &str) -> Result<Flags, String> {
    Flags::parse(&line.split_whitespace().map(str::to_owned).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_gos_syntax() {
        let flags =
            parse_line("-a :1 --a=:2 -stun=F --dev -http-port -1 -stun-port=0x10 -home=a=b -c -c").unwrap();
        assert_eq!(
            ["a", "home", "c", "certmode"].map(|name| flags.text(name)),
            [":2", "a=b", "-c", "letsencrypt"]
        );
        assert_eq!(["stun", "dev", "derp"].map(|name| flags.is_on(name)), [false, true, true]);
        assert_eq!(flags.whole("http-port"), Some(-1));
        assert_eq!(flags.unused(), ["stun-port"]);
        assert_eq!(
            ["0", "010", "+0b11", "0x1_0", "09", ""].map(whole),
            [Some(0), Some(8), Some(3), Some(16), None, None]
        );
    }

    #[test]
    fn stops_at_the_first_word_that_is_no_flag() {
        for (line, stray) in
            [("-stun false -dev", Some(2)), ("-- -dev", Some(2)), ("- -dev", Some(1)), ("--", None)]
        {
            let flags = parse_line(line).unwrap();
            assert_eq!(
                (flags.stray, flags.is_on("stun"), flags.is_on("dev")),
                (stray, true, false),
                "{line}"
            );
        }
    }

    #[test]
    fn a_wrong_flag_is_named() {
        for (line, phrase) in [
            ("-listen=:1", "no flag \"-listen\""),
            ("---a=:1", "no flag \"--a\""),
            ("-a", "-a needs a value"),
            ("-stun=no", "true or false"),
            ("-stun-port é", "whole number"),
            ("-tcp-user-timeout 15", "its unit"),
            ("-accept-connection-limit many", "a number"),
        ] {
            assert!(parse_line(line).err().unwrap().contains(phrase), "{line}");
        }
    }

    #[test]
    fn every_default_is_valid_and_every_flag_is_in_the_manual() {
        let manual =
            std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/migration.md")).unwrap();
        for (name, kind, default, _) in FLAGS {
            assert!(default.is_empty() || kind.check(default).is_ok(), "{name}");
            assert!(manual.contains(&format!("`-{name}`")), "{name}");
        }
    }
}
