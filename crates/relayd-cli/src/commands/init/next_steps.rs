//! What is left for the operator to do, ready to paste.

use std::net::SocketAddr;
use std::path::Path;

use relayd::{DerpMap, DerpMapFormat};

use super::plan::{ADMISSION, TAILSCALE, first, is_true};
use crate::commands::derp_map::caveats;
use crate::config::Layer;
use crate::options::{Options, TlsMode};
use crate::process::Failure;
use crate::values::address::Listen;

const UNIT: &str = "/lib/systemd/system/relayd.service";

const TAG_OWNER: &str = r#""tag:relay": []"#;
const GRANT: &str = r#"{"src": ["*"], "dst": ["tag:relay"], "app": {"tailscale.com/cap/relay": []}}"#;
/// Without it, a tailnet that had no policy would lose every connection.
const ALL_REACH_ALL: &str = r#"{"src": ["*"], "dst": ["*"], "ip": ["*"]}"#;

pub fn describe(
    config: &Path,
    is_system: bool,
    written: &Layer,
    options: &Options,
) -> Result<String, Failure> {
    let start = match is_system && Path::new(UNIT).exists() {
        true => "systemctl restart relayd".to_owned(),
        false => format!("relayd --config {}", config.display()),
    };
    let mut steps =
        vec![format!("Open these ports, here and at your provider: {}", ports(written, options).join(", "))];
    let has_map = options.derp.listen != Some(Listen(None));
    let map = has_map
        .then(|| options.builder().map_err(Failure::Usage)?.derp_map().map_err(Failure::from))
        .transpose()?;
    let control = first(written, "control-url");
    let has_keys = written.contains_key("allow-keys-file");
    let invites = first(written, "invitations").is_some_and(|value| is_true(&value));
    // A file of keys or invitations alone are for tunnels, which need no control server.
    let is_for_tailnets = !(has_keys || invites)
        || ADMISSION.iter().any(|&name| name != "allow-keys-file" && written.contains_key(name));
    steps.extend(control_steps(control.as_deref(), map.as_ref().filter(|_| is_for_tailnets)));
    steps.extend(map.as_ref().filter(|_| has_keys).and_then(|map| tunnel_step(written, map, options)));
    steps.extend(wireguard_steps(written));
    steps.push(format!("Start the relay: {start}"));
    if control.is_some() && !written.contains_key("auth-key-file") {
        steps.push(
            "Open the login link that `relayd status` shows, and give the new machine the tag tag:relay."
                .into(),
        );
    }
    if written.contains_key("mesh-key-file") && has_map {
        steps.push(format!(
            "Once every server of the region runs, give the control server this map in place of the one above:\n   \
             relayd derp-map --with OTHER_SERVERS --config {}",
            config.display()
        ));
    }
    if invites && has_map {
        steps.push(format!(
            "Invite each host, and run there what this prints: relayd invite NAME --config {}",
            config.display()
        ));
    }
    steps.push(format!("Check it: relayd doctor --config {}", config.display()));

    let mut text = format!(
        "The config is {}, and the keys are in {}.\n",
        config.display(),
        options.state_dir().display()
    );
    text.extend(caveats(options).filter(|_| has_map).map(|caveat| format!("Note: {caveat}.\n")));
    if control.is_some() && !has_map && first(written, "peer-relay").is_some_and(|value| value == "off") {
        text += "Note: DERP and the peer relay are off. For the tailnet, take listen, stun and peer-relay out of the config.\n";
    }
    if (has_keys || invites) && !has_map {
        text += "Note: a file of keys or an invitation does nothing while DERP is off. For tunnels, take listen and peer-relay out of the config.\n";
    }
    text.extend(steps.iter().zip(1..).map(|(step, number)| format!("\n{number}. {}\n", step.trim_end())));
    Ok(text)
}

fn values<'a>(written: &'a Layer, name: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    written
        .get(name)
        .into_iter()
        .flatten()
        .filter_map(|value| value.to_str())
        .flat_map(|value| value.split(','))
}

fn listener(text: &str) -> Option<SocketAddr> {
    text.split('=').next()?.parse::<Listen>().ok()?.0
}

fn ports(written: &Layer, options: &Options) -> Vec<String> {
    let is_acme = options.certificates.tls == Some(TlsMode::Acme);
    let mut ports = Vec::new();
    for (name, default, protocol, service, public) in [
        ("listen", ":443", "TCP", "DERP", options.derp_map.public_derp_port),
        ("http", if is_acme { ":80" } else { "off" }, "TCP", "HTTP", None),
        ("stun", ":3478", "UDP", "STUN", options.derp_map.public_stun_port),
        ("peer-relay", ":7777", "UDP", "peer relay", None),
        ("wireguard-hub", "off", "UDP", "hub", None),
        ("wireguard-forward", "off", "UDP", "forward", None),
        ("udp-forward", "off", "UDP", "forward", None),
    ] {
        let default = (!written.contains_key(name)).then_some(default);
        for port in values(written, name).chain(default).filter_map(listener).map(|address| address.port()) {
            let forwarded = public.map(|public| format!(", from {public}")).unwrap_or_default();
            ports.push(format!("{protocol} {port} ({service}{forwarded})"));
        }
    }
    ports
}

/// A whole policy would replace what is there, such as the rule for Tailscale SSH.
fn control_steps(control: Option<&str>, map: Option<&DerpMap>) -> Vec<String> {
    let additions = format!("Under \"tagOwners\":\n\n{TAG_OWNER},\n\n   Under \"grants\":\n\n{GRANT},");
    if control.is_some_and(|url| url.trim_end_matches('/') == TAILSCALE) {
        let map = map.map(|map| {
            format!(
                "\n\n   At the top level. A node that you share with another tailnet cannot be reached from there while this region\n   \
                 is its home, since that tailnet does not get your map.\n\n\"derpMap\": {},",
                map.render(DerpMapFormat::Tailscale).trim_end()
            )
        });
        let keep =
            "In Tailscale's admin console, open Access controls. Keep all that is there, and add these.";
        return vec![format!("{keep}\n   {additions}{}", map.unwrap_or_default())];
    }
    let policy = control.map(|_| {
        format!(
            "If Headscale has a policy, keep all that is there, and add these.\n   {additions}\n\n   \
             Only if it has none, put this into the file at its policy.path. Every node still reaches every other.\n\n\
             {{\n  \"tagOwners\": {{{TAG_OWNER}}},\n  \"grants\": [\n    {ALL_REACH_ALL},\n    {GRANT}\n  ]\n}}"
        )
    });
    let map = map.map(|map| {
        let yaml = map.render(DerpMapFormat::Headscale);
        format!(
            "Save this on Headscale's host, list the file under derp.paths, and restart Headscale.\n\n{yaml}"
        )
    });
    policy.into_iter().chain(map).collect()
}

fn tunnel_step(written: &Layer, map: &DerpMap, options: &Options) -> Option<String> {
    let listens_at = values(written, "listen").find_map(listener).map(|address| address.port());
    let port = options.derp_map.public_derp_port.or(listens_at).filter(|&port| port != 443);
    // Without TLS of its own it stands behind a proxy that has.
    let url = format!("https://{}{}", host(written), port.map(|port| format!(":{port}")).unwrap_or_default());
    let pin = map.pin().map(|pin| format!(" --pin {pin}")).unwrap_or_default();
    Some(format!(
        "On each host of a tunnel, run `relayd keygen relay.key`, and add the key that it prints to {}.\n   \
         Then run this there, with the other host's key, and give WireGuard 127.0.0.1:51821 as that peer's Endpoint.\n\n\
         relayd tunnel {url}{pin} --key relay.key --peer PEER_KEY=127.0.0.1:51821 --to 127.0.0.1:51820",
        first(written, "allow-keys-file")?
    ))
}

/// As it stands before a port.
fn host(written: &Layer) -> String {
    let host = first(written, "hostname").unwrap_or_default();
    if host.contains(':') { format!("[{host}]") } else { host }
}

fn wireguard_steps(written: &Layer) -> Vec<String> {
    let host = host(written);
    let lines =
        |address: SocketAddr| format!("Endpoint = {host}:{}\nPersistentKeepalive = 25", address.port());
    let hub = values(written, "wireguard-hub").filter_map(listener).map(|address| {
        format!(
            "On every member of the hub, put this into the [Peer] section of each other member.\n\n{}",
            lines(address)
        )
    });
    let forwards = values(written, "wireguard-forward").filter_map(|forward| {
        let (_, target) = forward.split_once('=')?;
        Some(format!(
            "On each client of {target}, put this into its [Peer] section.\n\n{}",
            lines(listener(forward)?)
        ))
    });
    hub.chain(forwards).collect()
}
