//! What the shards of one forwarded port share: the port, each client's session, and how that is stored.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use relayd_common::limits::wireguard::CLIENT_IDLE;
use relayd_common::{Charge, Moment, Share, UdpPath};
use relayd_runtime::udp::{BatchSocket, SocketOptions, bind_group};
use relayd_sessions::{Account, Activity, Flow, Match, OpenFlow, Protocol};
use relayd_wireguard::ForwardDrop;
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::target::Target;
use crate::Machine;
use crate::base::ledger::{FlowRow, Stamp, StoredPath};
use crate::dataplane::udp::{UdpEnv, UdpPort, datagrams};

/// What each client's socket to the target asks of the kernel.
const UPSTREAM_SOCKET_BYTES: usize = 4 << 20;

/// The sides of a forward's flow.
pub(super) const CLIENT: usize = 0;
pub(super) const TARGET: usize = 1;

/// The part of a session that can pass from one shard to another.
pub(super) struct Upstream {
    /// Not connected, so that the target can move without the session changing its port.
    pub socket: Arc<Socket>,
    pub address: SocketAddr,
    /// The relay never learns a forwarded client's key, so its session stands for one in the rates. It has the
    /// name of its forwarded port.
    pub payer: Arc<Account>,
    pub activity: Arc<Activity>,
    /// From the target's first answer on.
    pub flow: Mutex<Option<OpenFlow>>,
    is_answered: AtomicBool,
    _descriptor: (Charge, Option<Charge>),
}

impl Upstream {
    /// Port 0 is any.
    pub fn bind(port: u16, listen_port: u16, env: &UdpEnv) -> io::Result<Arc<Self>> {
        let take = |share: &Share| share.take(1).ok_or(io::ErrorKind::QuotaExceeded);
        let _descriptor = (take(&env.forward_sockets)?, env.borrowed_sockets.as_ref().map(take).transpose()?);
        let options = SocketOptions {
            buffer_bytes: env.buffer_bytes.min(UPSTREAM_SOCKET_BYTES),
            trains: env.core.offloads.get().gro,
            may_fragment: true,
        };
        let (bound, mut sockets) = bind_group((Ipv6Addr::UNSPECIFIED, port).into(), 1, options)?;
        let payer = Account::keyless(&env.core.table.journal);
        payer.set_machine(Some(Machine::new(&format!("forward-{listen_port}"), None, &[])));
        Ok(Arc::new(Self {
            socket: Arc::new(sockets.pop().ok_or(io::ErrorKind::NotFound)?),
            address: bound,
            payer,
            activity: Arc::default(),
            flow: Mutex::default(),
            is_answered: AtomicBool::new(false),
            _descriptor,
        }))
    }

    #[inline]
    pub fn record(&self, side: usize, run: &[u8], segment: usize, now: Moment) {
        self.activity.record(side, datagrams(run, segment), run.len() as u64, now);
        if side == TARGET || self.is_answered() {
            self.payer.count(Protocol::Forward, run.len() as u64);
        }
    }

    #[inline]
    pub fn is_answered(&self) -> bool {
        self.is_answered.load(Relaxed)
    }

    /// The target's answer is what admits a client. Only then does it spend any quota, also for what it has sent so far.
    pub fn note_answer(&self) {
        if !self.is_answered.swap(true, Relaxed) {
            self.payer.count(Protocol::Forward, self.activity.received(CLIENT).bytes.get());
        }
    }
}

pub(super) struct Session {
    pub client: Cell<UdpPath>,
    pub socket: BatchSocket,
    pub upstream: Arc<Upstream>,
    /// The target's side of the flow, while there is one.
    pub target: Cell<Option<UdpPath>>,
    /// When a request may next be copied to the target's other addresses.
    pub next_probe: Cell<Moment>,
    pub ended: Notify,
}

impl Session {
    pub fn close_flow(&self) {
        self.target.take();
        self.upstream.flow.lock().take();
    }
}

/// Ends its session when it is dropped.
pub(super) struct SessionGuard(pub Rc<Session>);

impl Drop for SessionGuard {
    fn drop(&mut self) {
        // A shard that has claimed the session keeps its flow.
        if Arc::strong_count(&self.0.upstream) == 1 {
            self.0.close_flow();
        }
        self.0.ended.notify_one();
    }
}

// What the shards of one forwarded port share.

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

// A forwarded port's sessions in the ledger. Each keeps its upstream port, so the target can speak first.

#[derive(Deserialize, Serialize)]
struct StoredSession {
    target_name: String,
    any_udp: bool,
    client: StoredPath,
    target: StoredPath,
    upstream_port: u16,
    last_seen: Stamp,
}

pub(super) fn row(shared: &Shared, flow: &Flow) -> Option<FlowRow> {
    let is_own = flow.listen == Some(shared.listen)
        && shared.target.destination().address == Some(flow.legs[TARGET].path.remote);
    let port = shared.port.name.as_ref().filter(|_| is_own)?;
    let last_seen = flow.activity.last_seen(CLIENT).max(flow.activity.last_seen(TARGET));
    let session = StoredSession {
        target_name: shared.target.name(),
        any_udp: shared.is_any_udp(),
        client: flow.legs[CLIENT].path.into(),
        target: flow.legs[TARGET].path.into(),
        upstream_port: flow.legs[TARGET].socket.port(),
        last_seen: shared.port.env.core.ledger.epoch.stamp(last_seen),
    };
    Some(FlowRow::new(port, &session))
}

/// Binds each session's port. Call it before the shards serve.
pub(super) fn restore(shared: &Shared) {
    let env = &shared.port.env;
    let (ledger, now) = (&env.core.ledger, env.core.clock.now());
    let mut sessions: Vec<StoredSession> =
        shared.port.name.iter().flat_map(|name| ledger.take_flows(name)).collect();
    sessions.retain(|session| {
        session.target_name == shared.target.name() && session.any_udp == shared.is_any_udp()
    });
    if sessions.is_empty() {
        return;
    }
    let mut restored = shared.restored.lock();
    for session in &sessions {
        let last_seen = ledger.epoch.moment(session.last_seen).min(now);
        let is_alive = now.since(last_seen) < CLIENT_IDLE && session.upstream_port != 0;
        if let Some(Ok(upstream)) =
            is_alive.then(|| Upstream::bind(session.upstream_port, shared.listen.port(), env))
        {
            upstream.activity.record(CLIENT, 0, 0, last_seen);
            restored.push(Restored {
                client: session.client.into(),
                target: session.target.into(),
                upstream,
            });
        }
    }
    if let Some(first) = restored.first().filter(|_| shared.target.destination().address.is_none()) {
        shared.target.settle_on(first.target.remote, now);
    }
    let upstreams = restored.iter().map(|session| (session.client.remote, Arc::downgrade(&session.upstream)));
    *shared.unclaimed.lock() = upstreams.collect();
    tracing::info!(port = %shared.listen, restored = restored.len(), stored = sessions.len(), "forwarded sessions carry on");
}
