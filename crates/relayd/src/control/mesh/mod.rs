//! The other DERP servers of the region. Each address of each peer gets an uplink: a connection on which this
//! relay learns who is there, and forwards packets to them.
//!
//! [`peers`] says which they are. An [`uplink`] shows the mesh key, after an [`introduction`] if the certificate is unknown.

pub(crate) mod introduction;
mod peers;
mod uplink;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use relayd_common::limits::mesh::ADDRESSES_PER_PEER;
use relayd_derp::Close;
use relayd_runtime::vital;
use relayd_wire::derp::MeshKey;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::uplink::{Dialler, Uplink};
use super::directory::{Directory, MapServer};
use crate::base::identity::Identity;
use crate::config::{MeshOptions, MeshPeer};
use crate::dataplane::derp::Derp;
use crate::{MeshLink, NodeKey};

/// Between look-ups of a peer's name.
const RESOLVE: Duration = Duration::from_secs(5);
/// Between looks at the DERP map.
const MAP_LOOK: Duration = Duration::from_secs(1);
/// Servers whose mesh key is remembered.
const PROVEN_SERVERS: usize = 4096;
/// How long a link in one direction may lack the other.
const ONE_WAY: Duration = Duration::from_secs(8);

pub(crate) struct Mesh {
    dialler: Arc<Dialler>,
    directory: Arc<dyn Directory>,
    configured: watch::Sender<Vec<MeshPeer>>,
    /// As the DERP map last had it.
    region: Mutex<Vec<MapServer>>,
    uplinks: Mutex<Vec<Weak<Uplink>>>,
    /// The key that each server has last shown.
    proven: Mutex<LruCache<NodeKey, MeshKey>>,
}

/// What the links alone do not show.
#[derive(Default)]
pub(crate) struct Health {
    /// The DERP servers that the map has in this relay's region.
    pub in_map: usize,
    /// Whether it reaches them all.
    pub is_whole: bool,
    pub has_key: bool,
    /// The addresses of servers that link to this one, which has no link back.
    pub one_way: Vec<SocketAddr>,
    /// The links that only the map asks for.
    pub unconfigured: Vec<SocketAddr>,
    /// Whether it has no link although a peer is up. A peer that is dead says nothing of this relay.
    pub is_shut_out: bool,
}

impl Mesh {
    pub fn new(
        options: MeshOptions,
        identity: Arc<Identity>,
        derp: Arc<Derp>,
        directory: Arc<dyn Directory>,
    ) -> Arc<Self> {
        let keys = watch::Sender::new(options.keys);
        Arc::new(Self {
            dialler: Arc::new(Dialler { keys, identity, derp, linked: Mutex::default() }),
            directory,
            configured: watch::Sender::new(options.peers),
            region: Mutex::default(),
            uplinks: Mutex::default(),
            proven: Mutex::new(LruCache::new(PROVEN_SERVERS)),
        })
    }

    pub fn keys(&self) -> Vec<MeshKey> {
        self.dialler.keys.borrow().clone()
    }

    fn knows(&self, shown: &MeshKey) -> bool {
        self.dialler.keys.borrow().iter().any(|key| key.matches(shown))
    }

    /// Whether a client that shows this key is a server of the region.
    pub fn accepts(&self, client: NodeKey, shown: Option<&MeshKey>) -> bool {
        let known = shown.filter(|shown| self.knows(shown));
        known.map(|key| self.proven.lock().insert(client, key.clone())).is_some()
    }

    /// Links to peers that stay are not disturbed, nor those from servers that have shown a key which stays.
    pub fn replace(&self, MeshOptions { keys, peers }: MeshOptions) {
        self.dialler.keys.send_replace(keys);
        self.configured.send_replace(peers);
        let derp = &self.dialler.derp;
        for (peer, _) in derp.core.table.connections().iter().filter(|(it, _)| it.flags.mesh_peer) {
            // Also one that others have pushed out of the list.
            if !self.proven.lock().peek(&peer.account.key).is_some_and(|key| self.knows(key)) {
                derp.close(peer, Close::Revoked);
            }
        }
    }

    fn close_revoked(&self) {
        let revoked = Vec::from_iter(
            self.proven.lock().iter().filter(|(_, key)| !self.knows(key)).map(|(&server, _)| server),
        );
        for account in revoked.iter().filter_map(|server| self.dialler.derp.core.table.find(server)) {
            for connection in account.connections().iter().filter(|connection| connection.flags.mesh_peer) {
                self.dialler.derp.close(connection, Close::Revoked);
            }
        }
    }

    fn uplinks(&self) -> Vec<Arc<Uplink>> {
        self.uplinks.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub fn links(&self) -> Vec<MeshLink> {
        self.uplinks().iter().map(|uplink| uplink.describe()).collect()
    }

    pub fn health(&self) -> Health {
        let (uplinks, derp) = (self.uplinks(), &self.dialler.derp);
        let linked = self.dialler.linked.lock().clone();
        let one_way = derp.watchers().into_iter().filter(|it| {
            !it.flags.prober
                && !linked.contains(&it.account.key)
                && derp.core.clock.now().since(it.since) > ONE_WAY
        });
        let is_configured =
            |uplink: &Uplink| self.configured.borrow().iter().any(|peer| peer.is_at(&uplink.peer.borrow()));
        let (region, has_key) = (self.region.lock().clone(), !self.dialler.keys.borrow().is_empty());
        // One server may have several nodes, such as one for each family.
        let is_reached = |peer: MeshPeer| {
            uplinks.iter().any(|it| {
                peer.is_at(&it.peer.borrow()) && ["up", "self", "standby"].contains(&it.describe().state)
            })
        };
        let identities = BTreeSet::from_iter(
            region.iter().map(|server| server.cert_name.as_ref().unwrap_or(&server.host)),
        );
        let in_map = if has_key { region.len() } else { identities.len() };
        let is_whole = linked.len() + 1 >= in_map
            || (has_key && region.iter().filter_map(peers::of_server).all(is_reached));
        Health {
            in_map,
            is_whole,
            has_key,
            one_way: one_way.map(|connection| connection.address).collect(),
            unconfigured: uplinks
                .iter()
                .filter(|it| !is_configured(it))
                .filter_map(|it| it.describe().address)
                .collect(),
            is_shut_out: linked.is_empty() && uplinks.iter().any(|uplink| uplink.is_refused()),
        }
    }

    fn add_uplink(&self, peer: &watch::Receiver<MeshPeer>, address: Option<SocketAddr>) -> Arc<Uplink> {
        let uplink = Arc::new(Uplink::new(peer.clone(), address));
        let mut uplinks = self.uplinks.lock();
        uplinks.retain(|old| old.strong_count() > 0);
        uplinks.push(Arc::downgrade(&uplink));
        uplink
    }

    fn wanted(&self) -> Vec<MeshPeer> {
        let mut region = self.region.lock();
        if let Some(servers) = peers::region(&self.directory.views()) {
            *region = servers;
        }
        let is_meshed = !self.dialler.keys.borrow().is_empty() && region.len() > 1;
        peers::merge(&self.configured.borrow(), if is_meshed { &region } else { &[] })
    }
}

/// Follows the peers until the relay stops.
pub(crate) async fn maintain(mesh: Arc<Mesh>) {
    let mut configured = mesh.configured.subscribe();
    let mut followed = Vec::<(watch::Sender<MeshPeer>, _)>::new();
    loop {
        let peers = mesh.wanted();
        followed.retain(|(known, _)| peers.iter().any(|peer| peer.is_at(&known.borrow())));
        for peer in peers {
            match followed.iter().find(|(known, _)| peer.is_at(&known.borrow())) {
                // A new pin is for the next dial.
                Some((known, _)) => drop(known.send_replace(peer)),
                None => {
                    let (known, peer) = watch::channel(peer);
                    followed.push((
                        known,
                        AbortOnDropHandle::new(tokio::spawn(vital(follow(mesh.clone(), peer)))),
                    ));
                }
            }
        }
        // A login may have been under way at a reload.
        mesh.close_revoked();
        tokio::select! {
            _ = configured.changed() => {}
            () = sleep(MAP_LOOK), if !mesh.directory.sessions().is_empty() || !mesh.keys().is_empty() => {}
        }
    }
}

/// Keeps an uplink to each address of one peer. While its name does not resolve, the last addresses stand.
async fn follow(mesh: Arc<Mesh>, peer: watch::Receiver<MeshPeer>) {
    let MeshPeer { dial_host, url, .. } = peer.borrow().clone();
    let mut tasks = BTreeMap::new();
    let mut unresolved = None;
    loop {
        let lookup = timeout(RESOLVE, tokio::net::lookup_host((dial_host.as_str(), url.port))).await;
        match lookup.map_err(std::io::Error::from).flatten() {
            Ok(found) => {
                let found: Vec<_> =
                    found.collect::<BTreeSet<_>>().into_iter().take(ADDRESSES_PER_PEER).collect();
                // A server that is draining leaves DNS before its clients leave it.
                tasks.retain(|address, (uplink, _): &mut (Arc<Uplink>, _)| {
                    found.contains(address) || uplink.is_up()
                });
                for address in found {
                    tasks.entry(address).or_insert_with(|| {
                        let uplink = mesh.add_uplink(&peer, Some(address));
                        (
                            uplink.clone(),
                            AbortOnDropHandle::new(tokio::spawn(vital(
                                uplink.keep(mesh.dialler.clone(), address),
                            ))),
                        )
                    });
                }
                unresolved = None;
            }
            Err(error) if tasks.is_empty() => {
                let problem = format!("cannot resolve {dial_host:?}: {error}. Check the name.");
                unresolved.get_or_insert_with(|| mesh.add_uplink(&peer, None)).report_down(problem.into());
            }
            Err(_) => {}
        }
        sleep(RESOLVE).await;
    }
}
