//! The running tunnel: one thread that forwards, and between two batches takes a signal, a request or a new roster.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use relayd_client::{Client, Connection};
use relayd_command::{Failure, print};
use relayd_common::limits::tunnel::FORWARDS;
use relayd_wire::members::Roster;
use tokio::net::TcpStream;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use crate::control::{self, Command, Listener, Refusal};
use crate::forward::{self, Offers};
use crate::members::{Follower, Network};
use crate::peers::{self, Peer};
use crate::ports::Ports;
use crate::settings::{Offer, Settings};
use crate::signals::{Signal, Signals};
use crate::status::Status;

/// How long a tunnel in the background stays without a connection.
const LINGER: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Foreground,
    /// `reach` started it.
    Background,
}

struct Daemon {
    settings: Settings,
    client: Arc<Client>,
    follower: Option<Follower>,
    roster: Roster,
    /// Those of the settings, and the members.
    peers: Vec<Peer>,
    ports: Ports,
    offers: Arc<Offers>,
    /// TCP connections from peers, and requests from this host.
    served: JoinSet<()>,
    requests: JoinSet<()>,
}

/// `load` reads the settings, at the start and for each reload.
pub async fn run(load: impl Fn() -> Result<Settings, String>, role: Role) -> Result<(), Failure> {
    let settings = load().map_err(Failure::Usage)?;
    let mut signals = Signals::new(settings.has_file)
        .map_err(|cause| Failure::Other(format!("cannot start the tunnel: {cause}")))?;
    let mut control = match Listener::open(&settings.control_file).await {
        Ok(listener) => Some(listener),
        Err(Refusal::Taken) => {
            let fix = "stop it, or add this to its config and run `reload`";
            return Err(Failure::Other(format!(
                "another tunnel runs with this key, and the two would take each other's packets; {fix}"
            )));
        }
        Err(Refusal::Failed(problem)) => {
            tracing::warn!(
                "`status`, `reload` and `reach` cannot find this tunnel: {problem}; set state-dir in a config"
            );
            None
        }
    };
    let mut daemon = Daemon::start(settings)?;
    if let Err(cause) = print(&daemon.summary()) {
        tracing::warn!("cannot print the local ports: {cause}");
    }
    let why = loop {
        let Daemon { client, follower, ports, roster, served, requests, .. } = &mut daemon;
        let takes =
            |from, packet: &[u8]| follower.as_ref().is_some_and(|follower| follower.takes(from, packet));
        let is_unused = role == Role::Background && served.is_empty() && requests.is_empty();
        tokio::select! {
            error = ports.forward(client, takes) => return Err(Failure::Other(error.to_string())),
            signal = signals.next() => match signal {
                Signal::Reload => drop(daemon.reload(&load)),
                Signal::Stop(name) => break name,
            },
            (command, stream) = or_never(control.as_mut().map(Listener::next)) => daemon.answer(command, stream, &load),
            roster = or_never(follower.as_ref().map(|it| it.next(client, roster.revision))) => daemon.follow(roster),
            Ok(connection) = client.accept() => daemon.serve(connection),
            Some(_) = served.join_next() => {}
            Some(_) = requests.join_next() => {}
            () = sleep(LINGER), if is_unused => break "a minute without use",
        }
    };
    let drops: Vec<_> =
        daemon.status().drops.iter().map(|(reason, count)| format!("{reason}={count}")).collect();
    tracing::info!("stopping on {why}; dropped {}", drops.join(" "));
    // This resets their TCP connections, and tells their peers.
    if !(daemon.served.is_empty() && daemon.requests.is_empty()) {
        daemon.client.close().await;
    }
    Ok(())
}

async fn or_never<T>(work: Option<impl Future<Output = T>>) -> T {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}

fn network_of(settings: &Settings) -> Option<Network> {
    let (membership, to) = settings.members.clone().zip(settings.to)?;
    Some(Network {
        membership,
        to,
        own: settings.login.key.public_key(),
        state_dir: settings.state_dir.clone(),
    })
}

fn follower_of(settings: &Settings) -> Result<Option<Follower>, String> {
    settings.members.as_ref().map(|members| Follower::new(members.server, &settings.login.key)).transpose()
}

/// A peer of the settings stands in for a member with its key, its name or its port.
fn peers_of(settings: &Settings, roster: &Roster) -> Vec<Peer> {
    let mut peers = settings.peers.clone();
    for member in network_of(settings).map(|network| network.peers(roster)).unwrap_or_default() {
        match peers::check(&member, &peers, settings.login.key.public_key(), settings.to) {
            Ok(()) => peers.push(member),
            Err(problem) => tracing::warn!(name = member.name, "a member is left out: {problem}"),
        }
    }
    peers
}

impl Daemon {
    fn start(settings: Settings) -> Result<Self, Failure> {
        let roster = network_of(&settings).map(|network| network.stored()).unwrap_or_default();
        let peers = peers_of(&settings, &roster);
        let mut daemon = Self {
            ports: Ports::default().rebind(&peers, settings.to).map_err(Failure::Other)?,
            client: Arc::new(settings.login.start().map_err(Failure::Usage)?),
            follower: follower_of(&settings).map_err(Failure::Usage)?,
            settings,
            roster,
            peers,
            offers: Arc::default(),
            served: JoinSet::new(),
            requests: JoinSet::new(),
        };
        daemon.publish(daemon.roster.clone());
        Ok(daemon)
    }

    /// On an error nothing has changed.
    fn reload(&mut self, load: impl Fn() -> Result<Settings, String>) -> Result<(), String> {
        let reloaded = load().and_then(|settings| {
            if settings.control_file != self.settings.control_file {
                return Err("another key file or state-dir needs a restart".into());
            }
            let is_same_network = settings.members.as_ref().map(|it| it.server)
                == self.settings.members.as_ref().map(|it| it.server);
            let roster = if is_same_network { self.roster.clone() } else { Roster::default() };
            let peers = peers_of(&settings, &roster);
            let (ports, follower) = (self.ports.rebind(&peers, settings.to)?, follower_of(&settings)?);
            if settings.login != self.settings.login {
                self.client = Arc::new(settings.login.start()?);
                // They hold the old login.
                self.served.abort_all();
                self.requests.abort_all();
            }
            (self.settings, self.peers, self.ports, self.follower) = (settings, peers, ports, follower);
            self.publish(roster);
            Ok(())
        });
        match &reloaded {
            Ok(()) => tracing::info!("reloaded"),
            Err(problem) => tracing::error!("the reload failed, and nothing has changed: {problem}"),
        }
        reloaded
    }

    /// If it cannot be followed, the next question brings it again.
    fn follow(&mut self, roster: Roster) {
        let peers = peers_of(&self.settings, &roster);
        match self.ports.rebind(&peers, self.settings.to) {
            Ok(ports) => {
                tracing::info!(members = roster.members.len(), "the members have changed");
                (self.peers, self.ports) = (peers, ports);
                self.publish(roster);
            }
            Err(problem) => tracing::error!("cannot take the new members: {problem}"),
        }
    }

    /// Puts the peers in force beyond the ports: in the offers, on disk and in WireGuard.
    fn publish(&mut self, roster: Roster) {
        let allowed =
            |offer: &Offer| offer.allow.iter().filter_map(|who| peers::find(&self.peers, who).ok()).collect();
        self.offers =
            Arc::new(self.settings.offers.iter().map(|offer| (offer.address, allowed(offer))).collect());
        if let Err(error) = self.client.allow(self.offers.iter().flat_map(|(_, allowed)| allowed).copied()) {
            tracing::error!("cannot offer ports: {error}");
        }
        let before = std::mem::replace(&mut self.roster, roster.clone());
        let Some(network) = network_of(&self.settings) else { return };
        let stored = network.store(&roster);
        spawn_blocking(move || {
            if let Err(problem) = stored.and_then(|()| network.apply(&before, &roster)) {
                tracing::warn!("WireGuard may not know the members: {problem}");
            }
        });
    }

    fn serve(&mut self, connection: Connection) {
        if self.served.len() >= FORWARDS {
            return forward::refuse(&connection, &format!("{FORWARDS} connections are open there"));
        }
        self.served.spawn(forward::serve(connection, self.offers.clone()));
    }

    fn answer(
        &mut self,
        command: Command,
        mut stream: TcpStream,
        load: impl Fn() -> Result<Settings, String>,
    ) {
        match command {
            Command::Status => {
                let status = Ok(self.status());
                self.requests.spawn(async move { control::answer(&mut stream, &status).await });
            }
            Command::Reload => {
                let reloaded = self.reload(load);
                self.requests.spawn(async move { control::answer(&mut stream, &reloaded).await });
            }
            Command::Reach { peer, port } => {
                let is_full = self.requests.len() >= FORWARDS;
                let peer = if is_full {
                    Err(format!("{FORWARDS} connections are open"))
                } else {
                    peers::find(&self.peers, &peer)
                };
                let client = self.client.clone();
                self.requests.spawn(async move {
                    let opened = async { forward::open(&client, peer?, port).await }.await;
                    control::answer(&mut stream, &opened.as_ref().map(drop).map_err(String::clone)).await;
                    if let Ok(opened) = opened {
                        opened.carry(stream).await;
                    }
                });
            }
        }
    }

    fn status(&self) -> Status {
        let forwards = self.served.len() + self.requests.len();
        Status::of(self.settings.login.key.public_key(), &self.client, &self.peers, &self.ports, forwards)
    }

    fn summary(&self) -> String {
        let urls: Vec<_> = self.client.relays().into_iter().map(|relay| relay.url).collect();
        let offers: String = self.offers.iter().map(|(address, _)| format!("  offer {address}\n")).collect();
        format!(
            "relayd tunnel to {}\n  key   {}\n{}{offers}\n",
            urls.join(" and "),
            self.settings.login.key.public_key(),
            self.ports
        )
    }
}
