//! What the config file should say: the flags, the answers, and defaults that keep the relay private.

use std::ffi::OsString;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::addresses;
use crate::config::Layer;
use crate::config::file::Contents;
use crate::values::{auth_key, text};

pub const TAILSCALE: &str = "https://controlplane.tailscale.com";
pub const ADMISSION: [&str; 4] = ["control-url", "allow-keys-file", "verify-url", "tailscaled-socket"];
const WIREGUARD: [&str; 3] = ["wireguard-hub", "wireguard-forward", "udp-forward"];

/// The files that get a copy beside the config, since the service may not be able to read them where they are, or they may not stay. A
/// certificate and a list of keys go on changing, so they stay in place.
const KEPT: [(&str, &str); 7] = [
    ("mesh-key-file", "mesh.key"),
    ("control-ca", "control-ca.pem"),
    ("admin-token-file", "admin-token"),
    ("acme-ca", "acme-ca.pem"),
    ("acme-eab-key-file", "acme-eab.key"),
    ("varz-key-file", "varz.key"),
    ("database-password-file", "database-password"),
];

pub struct Plan {
    pub options: Layer,
    /// The auth key, and its file.
    pub secret: Option<(String, PathBuf)>,
    /// The text of each other file that was given, and where it is kept.
    pub copies: Vec<(String, PathBuf)>,
}

pub fn first(layer: &Layer, name: &str) -> Option<String> {
    Some(layer.get(name)?.first()?.to_string_lossy().into_owned())
}

pub fn is_true(value: &str) -> bool {
    ["true", "yes", "on", "1"].contains(&&*value.to_lowercase())
}

/// The options so far, over those that the file has.
struct Draft<'a> {
    options: Layer,
    existing: &'a Contents,
}

impl Draft<'_> {
    fn get(&self, name: &str) -> Option<String> {
        first(&self.options, name).or_else(|| first(&self.existing.options, name))
    }

    fn is_on(&self, name: &str) -> bool {
        self.get(name).is_some_and(|value| is_true(&value))
    }

    fn has_any(&self, names: &[&str]) -> bool {
        names.iter().any(|name| self.get(name).is_some())
    }

    fn set_default(&mut self, name: &str, value: impl Into<OsString>) {
        if self.get(name).is_none() {
            self.options.insert(name.to_owned(), vec![value.into()]);
        }
    }
}

impl Plan {
    pub fn make(
        given: Layer,
        existing: &Contents,
        config: &Path,
        state: &Path,
        terminal: Option<Terminal>,
    ) -> Result<Self, String> {
        let mut key = match first(&given, "auth-key-file") {
            Some(path) => Some(text::read(Path::new(&path))?),
            None => auth_key::from_variables()?.and_then(|(_, key)| key),
        };
        let mut draft = Draft { options: given, existing };
        // The service may not be able to read the file that was given, so it gets a copy.
        draft.options.remove("auth-key-file");
        if first(&existing.options, "hostname").is_none() {
            choose_address(&mut draft, terminal)?;
        }
        let has_tables = existing.tables.iter().any(|(name, _)| name == "tailnet");
        if !has_tables
            && !draft.is_on("admit-anyone")
            && !draft.is_on("invitations")
            && !draft.has_any(&ADMISSION)
        {
            choose_service(&mut draft, terminal, key.is_some())?;
        }
        draft.set_default("state-dir", state);

        let mut secret = None;
        if draft.get("control-url").is_some() {
            if let (None, Some(terminal), None) = (&key, terminal, draft.get("auth-key-file")) {
                key = Some(
                    terminal
                        .ask_secret("An auth key with the tag tag:relay, or nothing to log in by a link")?,
                );
            }
            if let Some(key) = key.as_deref().map(str::trim).filter(|key| !key.is_empty()) {
                draft.set_default("auth-key-file", config.with_file_name("auth-key"));
                if key.starts_with("tskey-client-") {
                    draft.set_default("advertise-tags", "tag:relay");
                }
                secret = draft.get("auth-key-file").map(|path| (key.to_owned(), path.into()));
            }
        }
        let mut copies = Vec::new();
        for (option, name) in KEPT {
            let Some(given) = first(&draft.options, option) else { continue };
            let kept = config.with_file_name(name);
            copies.push((text::read(Path::new(&given))?, kept.clone()));
            draft.options.insert(option.into(), vec![kept.into()]);
        }
        draft.options.retain(|name, values| existing.options.get(name) != Some(values));
        Ok(Self { options: draft.options, secret, copies })
    }

    /// What it would overwrite.
    pub fn replaces(&self, existing: &Contents) -> Vec<&str> {
        let names =
            self.options.keys().filter(|name| existing.options.contains_key(*name)).map(String::as_str);
        let differs = |(new, path): &&(String, PathBuf)| {
            path.exists()
                && !text::read(path).is_ok_and(|old| old.trim().is_empty() || old.trim() == new.trim())
        };
        let copies = self.copies.iter().filter(differs).filter_map(|(_, path)| path.file_name()?.to_str());
        names.chain(self.secret.iter().filter(differs).map(|_| "auth key")).chain(copies).collect()
    }
}

/// Only the host's own interfaces are asked, so behind NAT there is nothing to propose.
fn choose_address(draft: &mut Draft<'_>, terminal: Option<Terminal>) -> Result<(), String> {
    let ipv6_table = std::fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let [ipv4, ipv6] = addresses::dialable(&if_addrs::get_if_addrs().unwrap_or_default(), &ipv6_table);
    let given = draft.get("hostname");
    let mut hostname = given.clone().or(ipv4.or(ipv6).map(|ip| ip.to_string())).unwrap_or_default();
    if let Some(terminal) = terminal.filter(|_| given.is_none()) {
        hostname = terminal.ask("The public address or DNS name of this host", &hostname)?;
    }
    if hostname.is_empty() {
        return Err(
            "no interface of this host has a public address; give the one that clients dial as --hostname"
                .into(),
        );
    }
    if let (Ok(IpAddr::V4(_)), Some(ipv6)) = (hostname.parse(), ipv6) {
        draft.set_default("public-ip", ipv6.to_string());
    }
    draft.set_default("hostname", hostname);
    Ok(())
}

fn choose_service(draft: &mut Draft<'_>, terminal: Option<Terminal>, has_key: bool) -> Result<(), String> {
    if let Some(terminal) = terminal.filter(|_| !draft.has_any(&WIREGUARD)) {
        loop {
            let question = "Relay for tailscale, headscale, tunnels, a WireGuard hub, or a WireGuard forward";
            match terminal.ask(question, "tailscale")?.to_lowercase().as_str() {
                "tailscale" => {}
                "headscale" => draft.set_default("control-url", terminal.ask("Headscale's URL", "")?),
                "tunnels" | "tunnel" => {
                    draft.set_default("invitations", "true");
                    return Ok(());
                }
                "hub" => {
                    draft.set_default("wireguard-hub", ":51820");
                    let members = terminal.ask("Its members, as NAME=PUBLIC_KEY with spaces between", "")?;
                    draft.options.insert(
                        "wireguard-peer".into(),
                        members.split_whitespace().map(Into::into).collect(),
                    );
                }
                "forward" => {
                    let target = terminal.ask("The WireGuard server, as HOST:PORT", "")?;
                    draft.set_default("wireguard-forward", format!(":51820={target}"));
                }
                _ => continue,
            }
            break;
        }
    }
    if has_key || !draft.has_any(&WIREGUARD) {
        draft.set_default("control-url", TAILSCALE);
    } else if draft.get("control-url").is_none() {
        // With no source of admission these would serve anyone.
        for service in ["listen", "stun", "peer-relay"] {
            draft.set_default(service, "off");
        }
    }
    Ok(())
}

// Questions on a terminal. They go to standard error, so that the result can be saved.

#[derive(Clone, Copy)]
pub struct Terminal;

impl Terminal {
    pub fn ask(self, question: &str, default: &str) -> Result<String, String> {
        let shown = if default.is_empty() { String::new() } else { format!(" [{default}]") };
        let _ = write!(io::stderr(), "{question}{shown}: ");
        let answer = io::stdin()
            .lines()
            .next()
            .and_then(Result::ok)
            .ok_or("no answer came, so nothing was changed")?;
        Ok(if answer.trim().is_empty() { default } else { answer.trim() }.to_owned())
    }

    pub fn ask_secret(self, question: &str) -> Result<String, String> {
        rpassword::prompt_password(format!("{question}: "))
            .map_err(|cause| format!("cannot read the answer: {cause}"))
    }

    pub fn confirms(self, question: &str) -> bool {
        self.ask(question, "no").is_ok_and(|answer| matches!(answer.to_lowercase().as_str(), "y" | "yes"))
    }
}
