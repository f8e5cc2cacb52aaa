//! One client of a forwarded port.

use std::cell::Cell;
use std::io;
use std::net::{Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use relayd_common::limits::wireguard::UPSTREAM_SOCKET_BYTES;
use relayd_common::{Charge, Moment, Share, UdpPath};
use relayd_runtime::udp::{BatchSocket, SocketOptions, bind_group};
use relayd_sessions::{Account, Activity, OpenFlow, Protocol};
use socket2::Socket;
use tokio::sync::Notify;

use crate::Machine;
use crate::dataplane::udp::{UdpEnv, datagrams};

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
