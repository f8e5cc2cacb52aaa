//! What the shards of one forwarded port share.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use relayd_common::UdpPath;
use relayd_sessions::Match;
use relayd_wireguard::ForwardDrop;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::session::Upstream;
use super::target::Target;
use crate::dataplane::udp::UdpPort;

pub(super) struct Shared {
    pub port: UdpPort<ForwardDrop>,
    pub listen: SocketAddr,
    pub target: Target,
    pub any_udp: AtomicBool,
    /// How many each shard has.
    pub clients: Box<[AtomicUsize]>,
    /// Cancelled when a reload removes the port.
    pub removed: CancellationToken,
    /// An earlier process's sessions, until the first shard takes them.
    pub restored: Mutex<Vec<Restored>>,
    /// Those of them whose client has not sent yet. Only that shows which shard the kernel gives it to.
    pub unclaimed: Mutex<HashMap<SocketAddr, Weak<Upstream>>>,
    /// Clients that another shard has claimed, for the first to let go of.
    pub claimed: Mutex<Vec<SocketAddr>>,
    pub has_claimed: Notify,
}

pub(super) struct Restored {
    pub client: UdpPath,
    pub target: UdpPath,
    pub upstream: Arc<Upstream>,
}

impl Shared {
    #[inline]
    pub fn is_any_udp(&self) -> bool {
        self.any_udp.load(Relaxed)
    }

    /// Handshakes stay outside a flow, since they show whether the target lives.
    pub fn matches(&self) -> Match {
        if self.is_any_udp() { Match::Any } else { Match::WireGuardData }
    }

    pub fn claim(&self, client: SocketAddr) -> Option<Arc<Upstream>> {
        let upstream = self.unclaimed.lock().remove(&client)?.upgrade()?;
        self.claimed.lock().push(client);
        self.has_claimed.notify_one();
        Some(upstream)
    }
}
