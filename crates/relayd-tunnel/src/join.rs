//! `join`: from an invitation to this host's keys, the tunnel's config and the wg-quick file.
//!
//! The keys are on disk before the invitation is spent, and the config comes last. So a `join` that was cut short can be run again.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::{Path, PathBuf, absolute};
use std::time::Duration;

use clap::Args;
use relayd_client::{Builder, NodeKey, Relay};
use relayd_command::key_file::{read_or_create, replace_private};
use relayd_command::{Failure, output};
use relayd_common::text::printable;
use relayd_dial::ServerUrl;
use relayd_wire::key::SecretKey;
use relayd_wire::members::{self, Invitation, Reply, Request, Roster};
use relayd_wire::wireguard::key_text;
use tokio::time::timeout;

use crate::members::{Network, is_sound};
use crate::settings::{CONFIG_FILE, Config, Flags, Membership, RelayTable, config_directory, is_root};

const INTERFACE: &str = "relayd0";
/// WireGuard's port, which the members' follow. All are below those that a system hands out by itself.
const LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 27700);
/// An Ethernet's, less IPv6, UDP, Geneve and WireGuard.
const MTU: u32 = 1412;
/// How often the relay is asked, and how long each answer may take.
const ASKS: usize = 3;
const ANSWER: Duration = Duration::from_secs(3);
const INVITATION_BYTES: u64 = 4 << 10;

const UNIT: &str = include_str!("../relayd-tunnel.service");
const PACKAGED_UNIT: &str = "/lib/systemd/system/relayd-tunnel.service";
const OWN_UNIT: &str = "/etc/systemd/system/relayd-tunnel.service";

#[derive(Debug, Args)]
pub struct Join {
    /// What `relayd invite` printed, or - to read it from standard input
    invitation: String,

    /// Send all traffic through this member, which must forward and masquerade
    #[arg(long, value_name = "NAME")]
    exit: Option<String>,
}

/// The system's own for root. With `--config`, and for any other user, all files lie together.
struct Places {
    is_system: bool,
    config: PathBuf,
    state_dir: PathBuf,
    wg_quick: PathBuf,
}

struct Joined {
    roster: Roster,
    /// The peer relay's addresses, and the one that was dialled.
    udp: Vec<IpAddr>,
    dialled: Option<IpAddr>,
}

impl Join {
    pub async fn run(&self, flags: &Flags, program: &str) -> Result<(), Failure> {
        let invitation = self.read_invitation().map_err(Failure::Usage)?;
        let places = Places::prepare(flags.config.as_deref())?;
        let key_file = places.config.with_extension("key");
        let wireguard_file = places.state_dir.join(format!("{INTERFACE}.key"));
        let (key, wireguard) = (read_or_create(&key_file)?, read_or_create(&wireguard_file)?);

        let mut table = RelayTable::of(&invitation.relay);
        table.ca_file = flags.ca_file.as_deref().and_then(|path| absolute(path).ok());
        let relay = table.relay(flags.http_proxy.as_deref()).map_err(Failure::Usage)?;
        let joined = join(&relay, &invitation, &key, &wireguard).await.map_err(Failure::Other)?;

        let exit = self.exit.as_deref().map(str::to_lowercase);
        let membership = Membership { server: invitation.server, interface: INTERFACE.into(), exit };
        let network = Network {
            membership: membership.clone(),
            own: key.node_key(),
            to: LISTEN,
            state_dir: places.state_dir.clone(),
        };
        let own = joined.roster.members.iter().find(|member| member.key == key.node_key());
        let own = own.ok_or_else(|| {
            Failure::Other("the relay does not list this host; ask for a new invitation".into())
        })?;
        let resolved = resolve(&table.url).await;
        table.address = joined.dialled.filter(|ip| resolved.contains(ip));
        let spared = resolved.into_iter().chain(joined.dialled).chain(joined.udp).collect();
        let wg_quick = format!(
            "[Interface]\nPrivateKey = {}\nAddress = {}/24\nListenPort = {}\nMTU = {MTU}\n\
             # The other members. The tunnel keeps that file, and the interface, up to date.\n\
             PostUp = wg addconf %i {}\n{}",
            key_text(&wireguard.expose_bytes()),
            own.address,
            LISTEN.port(),
            quoted(&network.peers_file()),
            default_route(&network, &joined.roster, &spared).map_err(Failure::Usage)?,
        );
        let config = Config {
            key: Some(key_file),
            state_dir: Some(places.state_dir.clone()),
            to: Some(LISTEN),
            transport: flags.transport.unwrap_or_default(),
            http_proxy: flags.http_proxy.clone(),
            members: Some(membership),
            relay: vec![table],
            ..Config::default()
        };
        let write = || {
            network.store(&joined.roster)?;
            replace_private(&places.wg_quick, &wg_quick)?;
            let start = places.install(program)?;
            replace_private(&places.config, &toml::to_string(&config).map_err(|error| error.to_string())?)
                .map(|()| start)
        };
        let start =
            write().map_err(|problem| Failure::Other(format!("{problem}; mend that, and run this again")))?;
        // The wg-quick file has it now.
        let _ = fs::remove_file(wireguard_file);
        let others = joined.roster.members.iter().filter(|member| *member != own);
        output(&format!(
            "This host is {}, at {}.\n{}The config is {}, and WireGuard's is {}.\nStart both:\n\n{start}\n",
            own.name,
            own.address,
            others.map(|member| format!("  {} is at {}\n", member.name, member.address)).collect::<String>(),
            places.config.display(),
            places.wg_quick.display(),
        ))
    }

    fn read_invitation(&self) -> Result<Invitation, String> {
        let mut bytes = self.invitation.clone().into_bytes();
        if self.invitation == "-" {
            bytes.clear();
            io::stdin()
                .take(INVITATION_BYTES)
                .read_to_end(&mut bytes)
                .map_err(|cause| format!("cannot read the invitation: {cause}"))?;
        }
        Ok(relayd_common::text::decode_lossy(&bytes).parse()?)
    }
}

impl Places {
    /// Makes the directories, and refuses to replace a config.
    fn prepare(config: Option<&Path>) -> Result<Self, Failure> {
        let is_system = config.is_none() && is_root();
        let config = config.map_or_else(|| config_directory().join(CONFIG_FILE), Path::to_owned);
        let config =
            absolute(config).map_err(|cause| Failure::Usage(format!("--config is not a path: {cause}")))?;
        let beside = config.parent().unwrap_or(&config).to_owned();
        let [state_dir, wireguard] = ["/var/lib/relayd-tunnel", "/etc/wireguard"]
            .map(|own| if is_system { own.into() } else { beside.clone() });
        let wg_quick: PathBuf = wireguard.join(format!("{INTERFACE}.conf"));
        let is_resumed = state_dir.join(format!("{INTERFACE}.key")).exists();
        if let Some(taken) =
            [&config, &wg_quick].into_iter().take(if is_resumed { 1 } else { 2 }).find(|path| path.exists())
        {
            let (taken, both) = (taken.display(), format!("{} and {}", config.display(), wg_quick.display()));
            return Err(Failure::Usage(format!(
                "{taken} exists, so the invitation is left unused; to join anew, remove {both}"
            )));
        }
        for directory in [&beside, &state_dir, &wireguard] {
            fs::create_dir_all(directory).map_err(|cause| {
                Failure::Other(format!(
                    "cannot make {}: {cause}; run this as root, or give --config",
                    directory.display()
                ))
            })?;
        }
        Ok(Self { is_system, config, state_dir, wg_quick })
    }

    /// Writes the unit where systemd runs and no package has brought it. Returns the commands that start the tunnel.
    fn install(&self, program: &str) -> Result<String, String> {
        if !(self.is_system && Path::new("/run/systemd/system").exists()) {
            return Ok(format!(
                "{program} --config {} &\nwg-quick up {}",
                quoted(&self.config),
                quoted(&self.wg_quick)
            ));
        }
        if ![PACKAGED_UNIT, OWN_UNIT].iter().any(|unit| Path::new(unit).exists()) {
            let own =
                std::env::current_exe().map_err(|cause| format!("cannot find this program: {cause}"))?;
            let subcommand = program.find(' ').map_or("", |space| &program[space..]);
            let unit = UNIT.replace("/usr/bin/relayd tunnel", &format!("{}{subcommand}", quoted(&own)));
            fs::write(OWN_UNIT, unit).map_err(|cause| format!("cannot write {OWN_UNIT}: {cause}"))?;
        }
        Ok("systemctl enable --now relayd-tunnel".into())
    }
}

/// For a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

async fn resolve(url: &str) -> Vec<IpAddr> {
    let Ok(ServerUrl { host, port, .. }) = url.parse() else { return Vec::new() };
    let addresses = timeout(ANSWER, tokio::net::lookup_host((host, port))).await.ok().and_then(Result::ok);
    addresses.into_iter().flatten().map(|address| address.ip()).collect()
}

/// The end of the wg-quick file. Without the rules, the tunnel's own packets would loop back into WireGuard. `PreUp` would be too
/// early: `wg-quick` puts its rules ahead of those that exist.
fn default_route(network: &Network, roster: &Roster, spared: &BTreeSet<IpAddr>) -> Result<String, String> {
    let Some(name) = &network.membership.exit else { return Ok(String::new()) };
    let exit = roster.members.iter().find(|member| member.name == *name && member.key != network.own);
    let exit = exit
        .ok_or_else(|| format!("no other member is called {name:?}; let it join, and then run this again"))?;
    let has_ipv6 = UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    let rules = spared.iter().filter(|ip| ip.is_ipv4() || has_ipv6).map(|ip| {
        let (family, rule) = (if ip.is_ipv4() { 4 } else { 6 }, format!("to {ip} lookup main priority 100"));
        format!("PostUp = ip -{family} rule add {rule}\nPreDown = ip -{family} rule del {rule}\n")
    });
    // IPv6 gets no address inside, so it fails at once and does not leak.
    let section = network.section(exit, if has_ipv6 { "0.0.0.0/0, ::/0" } else { "0.0.0.0/0" });
    Ok(format!("# The relay is reached outside the tunnel.\n{}{section}", rules.collect::<String>()))
}

async fn join(
    relay: &Relay,
    invitation: &Invitation,
    key: &SecretKey,
    wireguard: &SecretKey,
) -> Result<Joined, String> {
    let Invitation { server, secret, .. } = invitation;
    let mut proof = Vec::new();
    key.shared_with(server.as_bytes()).seal(secret.node_key().as_bytes(), &mut proof);
    let request = Request::Join {
        key: key.node_key(),
        wireguard_key: key_text(wireguard.node_key().as_bytes()),
        proof,
    };
    let problem = match ask(relay, secret, *server, &request).await {
        Ok(joined) => return Ok(joined),
        Err(problem) => problem,
    };
    // This host may have spent the invitation itself.
    let is_own = |joined: &Joined| {
        joined
            .roster
            .members
            .iter()
            .any(|member| member.wireguard_key == key_text(wireguard.node_key().as_bytes()))
    };
    let listed = ask(relay, key, *server, &Request::List { revision: 0 }).await;
    listed.ok().filter(is_own).ok_or(format!("cannot join: {problem}"))
}

async fn ask(relay: &Relay, key: &SecretKey, server: NodeKey, request: &Request) -> Result<Joined, String> {
    let login = key.expose_text().parse().map_err(|error| format!("{error}"))?;
    let client =
        Builder::new(relay.clone(), login).udp(false).connect().await.map_err(|error| error.to_string())?;
    let shared = key.shared_with(server.as_bytes());
    let reply = async || loop {
        let (_, packet) = client.recv().await.map_err(|error| error.to_string())?;
        match members::open(&packet, &shared) {
            Some(Reply::Roster(roster, udp)) if is_sound(&roster) => {
                let dialled =
                    client.relays().first().and_then(|relay| relay.address).map(|address| address.ip());
                return Ok(Joined { roster, udp, dialled });
            }
            Some(Reply::Refused(why)) => return Err(printable(&why)),
            _ => {}
        }
    };
    for _ in 0..ASKS {
        client.send(server, &members::seal(request, &shared)).await.map_err(|error| error.to_string())?;
        if let Ok(outcome) = timeout(ANSWER, reply()).await {
            return outcome;
        }
    }
    Err("the relay gave no answer; check that it is the one that made the invitation".into())
}
