//! What a connection to or from another server of the region must remember.

use std::collections::{BTreeSet, HashMap};
use std::hash::BuildHasher;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relayd_common::limits::mesh::REMOTE_KEYS;
use relayd_common::sync::Mutex;
use relayd_common::{Bucket, Moment};
use relayd_sessions::{Account, Route, Table};
use relayd_wire::derp::{Gone, kind, put_frame};
use relayd_wire::key::NodeKey;

use crate::Outbox;

/// Changes that one watcher may fall behind by before it is closed.
const WATCHER_BACKLOG: usize = 1 << 20;
/// Changes in one write to a watcher.
const PRESENCE_BATCH: usize = 256;
/// Pairs of keys that a peer's connection remembers having noted for peer-gone frames.
const NOTED_PAIRS: usize = 1024;
/// How long it remembers one.
const NOTED_FOR: Duration = Duration::from_secs(1);
/// Disco rates that the senders behind one peer are hashed into.
const REMOTE_DISCO_BUCKETS: usize = 256;
/// Senders of which a peer's connection remembers whether they are kept out, and for how long.
const SCREENED: usize = 256;
const SCREENED_FOR: Duration = Duration::from_millis(200);

#[derive(Debug, Default)]
pub(crate) struct MeshState {
    /// On an uplink, the keys that are connected to the server at its other end.
    remote: HashMap<NodeKey, Arc<Account>>,
    /// On a peer's connection, a cache of the (source, destination) pairs already recorded, and when.
    noted: Vec<(u64, Moment)>,
    /// Secret, so that a sender cannot choose whose queue flow and disco rate it shares.
    hasher: foldhash::quality::RandomState,
    disco: Vec<Bucket>,
    /// The last verdicts on senders, and when each was given.
    screened: Vec<Option<(NodeKey, bool, Moment)>>,
}

impl MeshState {
    /// The counterpart of derpserver's `AddPacketForwarder`.
    pub fn learn(&mut self, key: NodeKey, uplink: Route, table: &Table) {
        if self.remote.len() < REMOTE_KEYS {
            self.remote.entry(key).or_insert_with(|| table.account(key, None)).add_uplink(uplink);
        }
    }

    /// The counterpart of derpserver's `RemovePacketForwarder`.
    pub fn forget(&mut self, key: &NodeKey, uplink: Route, table: &Table, outbox: &mut Outbox) {
        if let Some(account) = self.remote.remove(key) {
            outbox.announce_gone(&account, uplink, table);
        }
    }

    pub fn forget_all(&mut self, uplink: Route, table: &Table, outbox: &mut Outbox) {
        for (_, account) in self.remote.drain() {
            outbox.announce_gone(&account, uplink, table);
        }
    }

    /// Whether this server keeps out a sender whom another has let in.
    #[inline]
    pub fn is_kept_out(&mut self, source: &NodeKey, table: &Table, now: Moment) -> bool {
        let Some(screen) = table.screen.get().filter(|_| table.has_blocks.load(Relaxed)) else {
            return false;
        };
        self.screened.resize(SCREENED, None);
        let slot = &mut self.screened[self.hasher.hash_one(source) as usize % SCREENED];
        slot.take_if(|(key, _, at)| key != source || now.since(*at) > SCREENED_FOR);
        slot.get_or_insert_with(|| (*source, screen(source), now)).1
    }

    /// A remote sender's pseudo-route in the queues, and its disco rate.
    #[inline]
    pub fn sender(&mut self, source: &NodeKey) -> (Route, &mut Bucket) {
        let hash = self.hasher.hash_one(source);
        self.disco.resize(REMOTE_DISCO_BUCKETS, Bucket::default());
        (Route::of_remote((hash >> 32) as u32), &mut self.disco[hash as usize % REMOTE_DISCO_BUCKETS])
    }

    /// Records that `destination` has heard from the remote `source`, without a lookup for every packet.
    #[inline]
    pub fn note_recipient(&mut self, source: &NodeKey, destination: &NodeKey, table: &Table, now: Moment) {
        let prefix = |key: &NodeKey| key.as_bytes().first_chunk().copied().map_or(0, u64::from_le_bytes);
        let pair = prefix(source) ^ prefix(destination).rotate_left(17);
        self.noted.resize(NOTED_PAIRS, Default::default());
        let (noted, since) = &mut self.noted[pair as usize % NOTED_PAIRS];
        if (*noted != pair || now.since(*since) > NOTED_FOR)
            && let Some(account) = table.find(source)
        {
            table.note_recipient(&account, *destination);
            (*noted, *since) = (pair, now);
        }
    }
}

// Tells a mesh peer which keys are connected here.

/// The keys whose presence one peer has yet to hear of. It holds no events: each key is reported as it stands
/// when its turn comes, so the peer converges however changes on different shards interleave.
#[derive(Debug, Default)]
pub struct Watcher {
    changed: Mutex<BTreeSet<NodeKey>>,
}

/// What marking a key asks of the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marked {
    /// The first change: the watcher's connection must be woken.
    First,
    Further,
    /// The watcher is too far behind and must be closed.
    Overflow,
}

impl Watcher {
    pub fn mark(&self, key: NodeKey) -> Marked {
        let mut changed = self.changed.lock();
        if changed.len() >= WATCHER_BACKLOG {
            return Marked::Overflow;
        }
        changed.insert(key);
        if changed.len() == 1 { Marked::First } else { Marked::Further }
    }

    /// The frames for the next few changes. Empty if there are none. The counterpart of derpserver's
    /// `sendMeshUpdates`.
    pub fn next_frames(&self, table: &Table) -> Vec<u8> {
        let mut frames = Vec::new();
        for key in std::iter::from_fn(|| self.changed.lock().pop_first()).take(PRESENCE_BATCH) {
            let Some(connection) = table.find(&key).and_then(|account| account.connections().pop()) else {
                put_frame(&mut frames, kind::PEER_GONE, [key.as_bytes(), &[Gone::Disconnected as u8]]);
                continue;
            };
            let ip = match connection.address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            let port = connection.address.port().to_be_bytes();
            let flags = [connection.flags.presence_flags()];
            put_frame(&mut frames, kind::PEER_PRESENT, [key.as_bytes(), &ip.octets(), &port, &flags]);
        }
        frames
    }
}
