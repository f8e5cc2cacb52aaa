//! The other DERP servers of the region. Each address of each peer gets an uplink: a connection on which this
//! relay learns who is there, and forwards packets to them.

mod peer;
mod uplink;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use relayd_common::limits::mesh::{ADDRESSES_PER_PEER, PEERS, RESOLVE};
use relayd_runtime::vital;
use relayd_wire::derp::MeshKey;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use self::peer::Peer;
use self::uplink::Uplink;
use crate::builder::Settings;
use crate::context::Context;
use crate::error::invalid;
use crate::{Builder, Error, NodeKey, Traffic};

/// One link to another server of the region.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MeshLink {
    /// The peer's URL.
    pub peer: String,
    /// The address that this link dials. `None` while the peer's name does not resolve.
    pub address: Option<SocketAddr>,
    /// `connecting`, `up`, `down`, `self` if the address is this relay's own, or `standby` if another link
    /// reaches the same server.
    pub state: &'static str,
    /// The key of the server there.
    pub key: Option<NodeKey>,
    /// Why it is down, and the fix.
    pub problem: Option<String>,
    /// What was forwarded since it came up.
    pub sent: Traffic,
}

impl Builder {
    /// The secret that the servers of a region share: 64 hexadecimal digits. Whoever has it can see who is
    /// connected, send under any key, and close any client.
    pub fn mesh_key(mut self, key: impl Into<String>) -> Self {
        self.0.mesh_key = Some(key.into());
        self
    }

    /// Adds a server of the region: `[https://|http://]HOST[:PORT][/DIAL_HOST][#PIN]`. Every address of the
    /// name gets a link, so one entry can stand for the whole region, this relay included.
    pub fn mesh_with(mut self, peer: impl Into<String>) -> Self {
        self.0.mesh_with.push(peer.into());
        self
    }
}

/// The peers that some settings name.
#[derive(Clone)]
pub(crate) struct Peers(Vec<Peer>);

impl Peers {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        if settings.mesh_with.len() > PEERS {
            return Err(invalid(format!(
                "too many mesh peers: list at most {PEERS}, or one name with many addresses"
            )));
        }
        if !settings.mesh_with.is_empty() && settings.mesh_key.is_none() {
            return Err(invalid(
                "a mesh needs a key: make one with `openssl rand -hex 32` and give it to every server",
            ));
        }
        let parse =
            |text: &String| text.parse().map_err(|cause| invalid(format!("the mesh peer {text:?}: {cause}")));
        settings.mesh_with.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

pub(crate) struct Mesh {
    key: Option<MeshKey>,
    peers: watch::Sender<Peers>,
    uplinks: Mutex<Vec<Weak<Uplink>>>,
    /// The servers that an uplink reaches now.
    linked: Mutex<BTreeSet<NodeKey>>,
}

impl Mesh {
    pub fn new(settings: &Settings) -> Result<Self, Error> {
        let key = settings.mesh_key.as_deref().map(str::parse).transpose();
        let key = key.map_err(|cause| invalid(format!("{cause}: make one with `openssl rand -hex 32`")))?;
        let (uplinks, linked) = Default::default();
        Ok(Self { key, peers: watch::Sender::new(Peers::parse(settings)?), uplinks, linked })
    }

    /// Whether a client that shows this key is a server of the region.
    pub fn accepts(&self, shown: Option<&MeshKey>) -> bool {
        self.key.as_ref().zip(shown).is_some_and(|(key, shown)| key.matches(shown))
    }

    /// Links to peers that stay are not disturbed.
    pub fn set_peers(&self, peers: Peers) {
        self.peers.send_replace(peers);
    }

    pub fn links(&self) -> Vec<MeshLink> {
        self.uplinks.lock().iter().filter_map(Weak::upgrade).map(|uplink| uplink.describe()).collect()
    }

    fn add_uplink(&self, peer: &Peer, address: Option<SocketAddr>) -> Arc<Uplink> {
        let (uplink, mut uplinks) = (Arc::new(Uplink::new(peer.clone(), address)), self.uplinks.lock());
        uplinks.retain(|old| old.strong_count() > 0);
        uplinks.push(Arc::downgrade(&uplink));
        uplink
    }
}

/// Follows the configured peers until the relay stops.
pub(crate) async fn maintain(context: Arc<Context>) {
    let (mut configured, mut followed) = (context.mesh.peers.subscribe(), Vec::new());
    loop {
        let Peers(peers) = configured.borrow_and_update().clone();
        followed.retain(|(peer, _)| peers.contains(peer));
        for peer in peers {
            if !followed.iter().any(|(known, _)| *known == peer) {
                followed.push((
                    peer.clone(),
                    AbortOnDropHandle::new(tokio::spawn(vital(follow(context.clone(), peer)))),
                ));
            }
        }
        if configured.changed().await.is_err() {
            return;
        }
    }
}

/// Keeps an uplink to each address of one peer. While its name does not resolve, the last addresses stand.
async fn follow(context: Arc<Context>, peer: Peer) {
    let (mut tasks, mut unresolved) = (BTreeMap::new(), None);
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
                        let uplink = context.mesh.add_uplink(&peer, Some(address));
                        (
                            uplink.clone(),
                            AbortOnDropHandle::new(tokio::spawn(vital(
                                uplink.keep(context.clone(), address),
                            ))),
                        )
                    });
                }
                unresolved = None;
            }
            Err(error) if tasks.is_empty() => {
                let problem = format!("cannot resolve {:?}: {error}. Check the name.", peer.dial_host);
                unresolved.get_or_insert_with(|| context.mesh.add_uplink(&peer, None)).report_down(problem);
            }
            Err(_) => {}
        }
        sleep(RESOLVE).await;
    }
}
