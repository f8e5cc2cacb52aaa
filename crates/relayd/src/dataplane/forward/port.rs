use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::BoxFuture;
use relayd_sessions::Match;

use super::shard::{self, Shared};
use super::target::Target;
use crate::config::ForwardOptions;
use crate::dataplane::udp::{PortSpec, UdpEnv, UdpPort, UdpService};
use crate::{Error, ForwardedPort, Sessions, Stats};

pub(crate) const NAME: &str = "a forwarded port";

pub(crate) struct Forward(Arc<Shared>);

impl Forward {
    pub fn bind(options: &ForwardOptions, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        let spec = PortSpec { name: NAME, label: "wireguard_forward", forwards: true };
        let port = UdpPort::bind(spec, Some(options.listen), env)?;
        Ok(Arc::new(Self(Arc::new(Shared {
            listen: port.address.unwrap_or(options.listen),
            port,
            target: Target::new(&options.target),
            any_udp: options.any_udp,
            clients: (0..env.core.shards).map(|_| Default::default()).collect(),
        }))))
    }

    fn clients(&self) -> usize {
        self.0.clients.iter().map(|count| count.load(Relaxed)).sum()
    }
}

impl UdpService for Forward {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        shard::serve(self.0.clone(), shard)
    }

    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move { self.0.target.follow(self.0.port.env.core.clock).await })
    }

    fn forwarding_port(&self) -> Option<(SocketAddr, Match)> {
        Some((self.0.listen, self.0.matches()))
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.wireguard_forward_clients += self.clients() as u64;
        self.0.port.counters.iter().for_each(|counters| stats.wireguard_forwarded.add(&counters.forwarded));
        self.0.port.add_drops(stats);
    }

    fn add_sessions(&self, sessions: &mut Sessions) {
        sessions.forwarded_ports.push(ForwardedPort {
            listen: self.0.listen,
            target: self.0.target.name.clone(),
            address: self.0.target.address(),
            clients: self.clients(),
        });
    }
}
