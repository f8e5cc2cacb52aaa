//! The other DERP servers of the region. Each address of each peer gets an uplink: a connection on which this
//! relay learns who is there, and forwards packets to them.

mod uplink;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::mesh::ADDRESSES_PER_PEER;
use relayd_runtime::vital;
use relayd_wire::derp::MeshKey;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::uplink::{Dialler, Uplink};
use crate::MeshLink;
use crate::base::identity::Identity;
use crate::config::{MeshOptions, MeshPeer};
use crate::dataplane::derp::Derp;

/// Between look-ups of a peer's name.
const RESOLVE: Duration = Duration::from_secs(5);

pub(crate) struct Mesh {
    dialler: Arc<Dialler>,
    peers: watch::Sender<Vec<MeshPeer>>,
    uplinks: Mutex<Vec<Weak<Uplink>>>,
}

impl Mesh {
    pub fn new(options: MeshOptions, identity: Arc<Identity>, derp: Arc<Derp>) -> Arc<Self> {
        let dialler = Arc::new(Dialler { key: options.key, identity, derp, linked: Mutex::default() });
        Arc::new(Self { dialler, peers: watch::Sender::new(options.peers), uplinks: Mutex::default() })
    }

    /// Whether a client that shows this key is a server of the region.
    pub fn accepts(&self, shown: Option<&MeshKey>) -> bool {
        self.dialler.key.as_ref().zip(shown).is_some_and(|(key, shown)| key.matches(shown))
    }

    /// Links to peers that stay are not disturbed.
    pub fn set_peers(&self, peers: Vec<MeshPeer>) {
        self.peers.send_replace(peers);
    }

    pub fn links(&self) -> Vec<MeshLink> {
        self.uplinks.lock().iter().filter_map(Weak::upgrade).map(|uplink| uplink.describe()).collect()
    }

    fn add_uplink(&self, peer: &MeshPeer, address: Option<SocketAddr>) -> Arc<Uplink> {
        let uplink = Arc::new(Uplink::new(peer.clone(), address));
        let mut uplinks = self.uplinks.lock();
        uplinks.retain(|old| old.strong_count() > 0);
        uplinks.push(Arc::downgrade(&uplink));
        uplink
    }
}

/// Follows the configured peers until the relay stops.
pub(crate) async fn maintain(mesh: Arc<Mesh>) {
    let mut configured = mesh.peers.subscribe();
    let mut followed = Vec::new();
    loop {
        let peers = configured.borrow_and_update().clone();
        followed.retain(|(peer, _)| peers.contains(peer));
        for peer in peers {
            if !followed.iter().any(|(known, _)| *known == peer) {
                followed.push((
                    peer.clone(),
                    AbortOnDropHandle::new(tokio::spawn(vital(follow(mesh.clone(), peer)))),
                ));
            }
        }
        if configured.changed().await.is_err() {
            return;
        }
    }
}

/// Keeps an uplink to each address of one peer. While its name does not resolve, the last addresses stand.
async fn follow(mesh: Arc<Mesh>, peer: MeshPeer) {
    let mut tasks = BTreeMap::new();
    let mut unresolved = None;
    loop {
        let lookup =
            timeout(RESOLVE, tokio::net::lookup_host((peer.dial_host.as_str(), peer.url.port))).await;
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
                let problem = format!("cannot resolve {:?}: {error}. Check the name.", peer.dial_host);
                unresolved.get_or_insert_with(|| mesh.add_uplink(&peer, None)).report_down(problem);
            }
            Err(_) => {}
        }
        sleep(RESOLVE).await;
    }
}
