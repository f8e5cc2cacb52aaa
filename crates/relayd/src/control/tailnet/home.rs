//! Chooses the DERP region in which the node can be reached.

use std::time::Duration;

use relayd_dial::{Dialer, Error, FrameReader, ServerUrl, Transport, Trust, connect_tcp, upgrade};
use relayd_tailnet::{DerpNode, Region};
use relayd_wire::derp::{MAGIC, split_key};
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::node::Node;
use super::tailnets::Handles;
use crate::NodeKey;

/// DERP servers that are tried in the search for a home region.
const HOME_PROBES: usize = 128;
/// How long one of them may take to answer.
const HOME_PROBE: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq)]
pub(super) struct Home {
    pub region: u32,
    /// `None` if the server is this very relay.
    pub server: Option<DerpNode>,
}

impl Home {
    /// Whether a connection to one also serves the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.region == other.region || self.server == other.server
    }

    pub fn is_in(&self, regions: &[Region]) -> bool {
        let region = regions.iter().find(|region| region.id == self.region);
        region.is_some_and(|region| self.server.as_ref().is_none_or(|server| region.nodes.contains(server)))
    }
}

/// Where a server can be dialled. Its addresses, if the map gives any, replace DNS.
pub(super) fn hosts(server: &DerpNode) -> impl Iterator<Item = String> {
    server
        .ips
        .iter()
        .map(ToString::to_string)
        .chain(server.ips.is_empty().then(|| server.host.trim_matches(['[', ']']).into()))
}

/// A connection to a server of the DERP map that is ready for the login, and what it has sent so far.
pub(super) async fn open(server: &DerpNode, roots: Trust) -> Result<(Transport, Vec<u8>), Error> {
    let port = server.derp_port.unwrap_or(443);
    let as_written = || ServerUrl { tls: true, host: server.host.clone(), port };
    let url = ServerUrl::of_node(&server.host, &server.ips, port).unwrap_or_else(as_written);
    let (trust, certified) = match server.cert_name.as_deref().map(|name| (name, name.parse())) {
        _ if server.insecure => (Trust::Anything, url.clone()),
        Some((_, Ok(pin))) => (Trust::Pin(pin), url.clone()),
        Some((name, Err(_))) => (roots, ServerUrl { host: name.into(), ..url.clone() }),
        None => (roots, url.clone()),
    };
    let dialer = Dialer::new(certified, &trust)?;
    // A proxy is asked for the name, as by stock clients.
    let route = Dialer::new(ServerUrl { tls: false, ..url.clone() }, &Trust::Anything)?.through_environment();
    let mut hosts = hosts(server).filter(|_| route.proxy().is_none());
    let mut connected = match hosts.next() {
        Some(host) => connect_tcp(&host, port).await,
        None => route.connect().await,
    };
    while connected.is_err()
        && let Some(host) = hosts.next()
    {
        connected = connect_tcp(&host, port).await;
    }
    let mut stream = dialer.secure(connected?).await?;
    let early = upgrade(&mut stream, &url).await?;
    Ok((stream, early))
}

/// The region that this relay serves, or else the one that answers first. `previous` wins if it is not
/// much slower, because every change of home costs the whole tailnet a netmap update.
pub(super) async fn choose(
    handles: &Handles,
    node: &Node,
    regions: &[Region],
    previous: Option<u32>,
) -> Result<Home, String> {
    let servers = || {
        let all = regions.iter().flat_map(|region| region.nodes.iter().map(move |server| (region, server)));
        all.filter(|(_, server)| server.derp_port.is_some())
    };
    let serves_derp = handles.derp_port.is_some();
    let pins = handles.identity.pins();
    if let Some((region, _)) = servers()
        .find(|(_, server)| serves_derp && pins.iter().any(|own| server.cert_name.as_ref() == Some(&own.pin)))
    {
        return Ok(Home { region: region.id, server: None });
    }

    // Custom regions have the highest numbers, and this relay can only be in one of those.
    let mut candidates: Vec<_> = servers().collect();
    candidates.sort_by_key(|(region, _)| std::cmp::Reverse(region.id));
    let mut probes = JoinSet::new();
    for (region, server) in candidates.into_iter().take(HOME_PROBES) {
        let Region { id, avoid, .. } = *region;
        let server = server.clone();
        let roots = node.roots();
        probes.spawn(async move { (id, avoid, probe(&server, roots).await, server) });
    }
    let mut answered = Vec::new();
    let mut problem = "the DERP map has no server".to_owned();
    while let Some(Ok((region, avoid, outcome, server))) = probes.join_next().await {
        match outcome {
            Ok((key, _)) if key == handles.identity.key.node_key() => {
                return Ok(Home { region, server: None });
            }
            Ok((_, took)) => {
                let cost = if previous == Some(region) { took / 2 } else { took };
                answered.push(((avoid, cost), Home { region, server: Some(server) }));
            }
            // Behind NAT without hairpinning, the relay cannot dial its own name.
            Err(_)
                if serves_derp
                    && handles.identity.host.as_ref().is_some_and(|host| {
                        host.to_string().eq_ignore_ascii_case(server.host.trim_end_matches('.'))
                    })
                    && handles.derp_port == server.derp_port =>
            {
                return Ok(Home { region, server: None });
            }
            Err(cause) => problem = format!("{:?}: {cause}", server.host),
        }
    }
    answered.into_iter().min_by_key(|(cost, _)| *cost).map(|(_, home)| home).ok_or(problem)
}

/// A server's key, and how long it took to learn it.
async fn probe(server: &DerpNode, roots: Trust) -> Result<(NodeKey, Duration), String> {
    let started = Instant::now();
    let greeted = timeout(HOME_PROBE, async {
        let (mut stream, early) = open(server, roots).await.map_err(|error| error.to_string())?;
        let mut frames = FrameReader::new(early);
        let greeting = frames.read(&mut stream).await.map_err(|error| error.to_string())?;
        let (key, _) =
            greeting.body.strip_prefix(MAGIC).and_then(split_key).ok_or("it does not speak DERP")?;
        Ok((key, started.elapsed()))
    });
    greeted.await.unwrap_or_else(|_| Err("it did not answer in time".into()))
}

impl Node {
    pub(super) fn roots(&self) -> Trust {
        Trust::Roots { ca_file: self.ca_file.clone() }
    }
}
