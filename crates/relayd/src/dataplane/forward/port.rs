use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use relayd_sessions::Flow;

use super::session::{self, Shared};
use super::shard;
use super::target::{Caller, Target};
use crate::base::ledger::FlowRow;
use crate::config::ForwardOptions;
use crate::dataplane::udp::{PortSpec, UdpEnv, UdpPort, UdpService};
use crate::{Error, ForwardedPort, Sessions, Stats};

pub(crate) const NAME: &str = "a forwarded port";

pub(crate) struct Forward {
    shared: Arc<Shared>,
    /// As the options give it, perhaps with port 0.
    pub wanted: SocketAddr,
}

impl Forward {
    pub fn bind(options: &ForwardOptions, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        let spec = PortSpec { name: NAME, label: "wireguard_forward", forwards: true, may_fragment: true };
        let port = UdpPort::bind(spec, Some(options.listen), env)?;
        let shared = Arc::new(Shared {
            listen: port.address.unwrap_or(options.listen),
            port,
            target: Target::new(&options.target),
            any_udp: options.any_udp.into(),
            clients: (0..env.core.shards).map(|_| Default::default()).collect(),
            removed: Default::default(),
            restored: Default::default(),
            unclaimed: Default::default(),
            claimed: Default::default(),
            has_claimed: Default::default(),
        });
        session::restore(&shared);
        Ok(Arc::new(Self { shared, wanted: options.listen }))
    }

    pub fn is_as(&self, options: &ForwardOptions) -> bool {
        let shared = &self.shared;
        (self.wanted, shared.target.name(), shared.is_any_udp())
            == (options.listen, options.target.clone(), options.any_udp)
    }

    /// Keeps the port, and ends its sessions.
    pub fn retarget(&self, options: &ForwardOptions) {
        self.shared.any_udp.store(options.any_udp, Relaxed);
        self.shared.unclaimed.lock().clear();
        self.shared.target.rename(&options.target);
    }

    pub fn remove(&self) {
        self.shared.removed.cancel();
    }

    fn clients(&self) -> usize {
        self.shared.clients.iter().map(|count| count.load(Relaxed)).sum()
    }
}

impl UdpService for Forward {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        shard::serve(self.shared.clone(), shard)
    }

    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            self.shared.removed.run_until_cancelled(self.shared.target.follow()).await;
        })
    }

    fn row(&self, flow: &Flow) -> Option<FlowRow> {
        session::row(&self.shared, flow)
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.wireguard_forward_clients += self.clients() as u64;
        for counters in &self.shared.port.counters {
            stats.wireguard_forwarded.add(&counters.forwarded);
        }
        self.shared.port.add_drops(stats);
    }

    fn add_sessions(&self, sessions: &mut Sessions) {
        let now = self.shared.port.env.core.clock.now();
        sessions.forwarded_ports.push(ForwardedPort {
            listen: self.shared.listen,
            target: self.shared.target.name(),
            address: self.shared.target.destination().address,
            clients: self.clients(),
            is_silent: self.shared.target.is_silent(Caller::Known, now),
            ignores_newcomers: self.shared.target.is_silent(Caller::Unknown, now),
        });
    }
}
