//! Follows the list of members that the inviting relay keeps, and gives them to WireGuard.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use relayd_client::{Client, NodeKey};
use relayd_command::key_file::replace_private;
use relayd_common::limits::admin::STORED_FILE_BYTES;
use relayd_common::limits::admission::MEMBERS;
use relayd_wire::key::{SecretKey, SharedKey};
use relayd_wire::members::{self, Member, Reply, Request, Roster};
use tokio::sync::Notify;
use tokio::time::{Instant, timeout};

use crate::peers::Peer;
use crate::settings::Membership;

/// Between questions. The relay says at once when a host joins, so this is only how late a removal is learned of.
const ASK: Duration = Duration::from_secs(5 * 60);
/// Between those that get no answer, and between looks for a new login.
const ASK_AGAIN: Duration = Duration::from_secs(5);
const LOOK: Duration = Duration::from_secs(1);

/// One host's view of the members, and the files in which it keeps that.
#[derive(Clone)]
pub struct Network {
    pub membership: Membership,
    pub own: NodeKey,
    /// WireGuard's address. A member's port is that many above it as the last byte of its address says.
    pub to: SocketAddr,
    pub state_dir: PathBuf,
}

impl Network {
    fn roster_file(&self) -> PathBuf {
        self.state_dir.join(format!("{}.members.json", self.membership.interface))
    }

    /// WireGuard's `[Peer]` sections.
    pub fn peers_file(&self) -> PathBuf {
        self.state_dir.join(format!("{}.peers", self.membership.interface))
    }

    /// If that is missing or damaged, the relay gives it again.
    pub fn stored(&self) -> Roster {
        let text = relayd_common::text::read(&self.roster_file(), STORED_FILE_BYTES).unwrap_or_default();
        serde_json::from_str(&text).ok().filter(is_sound).unwrap_or_default()
    }

    fn others<'a>(&self, roster: &'a Roster) -> impl Iterator<Item = &'a Member> {
        roster.members.iter().filter(|member| member.key != self.own)
    }

    fn endpoint(&self, member: &Member) -> SocketAddr {
        SocketAddr::new(self.to.ip(), self.to.port().saturating_add(member.address.octets()[3].into()))
    }

    pub fn peers(&self, roster: &Roster) -> Vec<Peer> {
        let peer = |member: &Member| Peer {
            key: member.key,
            name: Some(member.name.clone()),
            local: Some(self.endpoint(member)),
        };
        self.others(roster).map(peer).collect()
    }

    pub fn section(&self, member: &Member, allowed: &str) -> String {
        let (Member { name, wireguard_key, .. }, endpoint) = (member, self.endpoint(member));
        format!(
            "\n# {name}\n[Peer]\nPublicKey = {wireguard_key}\nEndpoint = {endpoint}\nAllowedIPs = {allowed}\n"
        )
    }

    pub fn store(&self, roster: &Roster) -> Result<(), String> {
        let sections =
            self.others(roster).map(|member| match self.membership.exit.as_ref() == Some(&member.name) {
                true => self.section(member, "0.0.0.0/0, ::/0"),
                false => self.section(member, &format!("{}/32", member.address)),
            });
        replace_private(
            &self.peers_file(),
            &format!("# The tunnel rewrites this file.\n{}", sections.collect::<String>()),
        )?;
        replace_private(&self.roster_file(), &serde_json::to_string_pretty(roster).unwrap_or_default())
    }

    /// Changes the interface if it is up. If not, `wg-quick` reads the file when it starts. It blocks.
    pub fn apply(&self, before: &Roster, roster: &Roster) -> Result<(), String> {
        let interface = &self.membership.interface;
        if !wg(&["show", "interfaces"], None)?.split_whitespace().any(|name| name == interface) {
            return Ok(());
        }
        for gone in before
            .members
            .iter()
            .filter(|old| roster.members.iter().all(|new| new.wireguard_key != old.wireguard_key))
        {
            wg(&["set", interface, "peer", &gone.wireguard_key, "remove"], None)?;
        }
        wg(&["addconf", interface], Some(&self.peers_file())).map(drop)
    }
}

fn wg(arguments: &[&str], file: Option<&Path>) -> Result<String, String> {
    let ran = Command::new("wg").args(arguments).args(file).output();
    let ran = ran.map_err(|cause| format!("cannot run wg: {cause}; install wireguard-tools"))?;
    if !ran.status.success() {
        return Err(format!(
            "wg says {:?}; the tunnel needs CAP_NET_ADMIN for that",
            String::from_utf8_lossy(&ran.stderr).trim()
        ));
    }
    Ok(String::from_utf8_lossy(&ran.stdout).into_owned())
}

/// Its text goes into files that root reads.
pub fn is_sound(roster: &Roster) -> bool {
    roster.members.len() <= MEMBERS && roster.members.iter().all(Member::is_sound)
}

/// Asks the relay at each login, when told of a change, and now and then.
pub struct Follower {
    server: NodeKey,
    shared: SharedKey,
    logins: Cell<u64>,
    ask_at: Cell<Instant>,
    arrived: RefCell<Option<Roster>>,
    news: Notify,
}

impl Follower {
    pub fn new(server: NodeKey, own: &relayd_client::SecretKey) -> Result<Self, String> {
        let own = own.expose_text().parse::<SecretKey>().map_err(|error| error.to_string())?;
        let (shared, ask_at) = (own.shared_with(server.as_bytes()), Instant::now().into());
        Ok(Self { server, shared, logins: 0.into(), ask_at, arrived: None.into(), news: Notify::new() })
    }

    /// Says whether the packet was the relay's word on the members.
    pub fn takes(&self, from: NodeKey, packet: &[u8]) -> bool {
        let Some(reply) = (from == self.server).then(|| members::open(packet, &self.shared)).flatten() else {
            return false;
        };
        self.ask_at.set(Instant::now() + if matches!(reply, Reply::Changed) { Duration::ZERO } else { ASK });
        if let Reply::Roster(roster, _) = reply {
            self.arrived.replace(Some(roster));
        }
        self.news.notify_one();
        true
    }

    /// The next roster that is newer than `revision`. Dropping the future loses none.
    pub async fn next(&self, client: &Client, revision: u64) -> Roster {
        loop {
            if let Some(roster) =
                self.arrived.take().filter(|roster| roster.revision > revision && is_sound(roster))
            {
                return roster;
            }
            let logins = client.relays().iter().map(|relay| relay.logins).sum();
            if self.logins.replace(logins) != logins || (logins > 0 && Instant::now() >= self.ask_at.get()) {
                self.ask_at.set(Instant::now() + ASK_AGAIN);
                let _ =
                    client.try_send(self.server, &members::seal(&Request::List { revision }, &self.shared));
            }
            let _ = timeout(LOOK, self.news.notified()).await;
        }
    }
}
