//! Joins `relayd-kernel` to the session table, the rates and the counts.

use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::kernel::KERNEL_FLOWS;
use relayd_kernel::{Forwarding, Port, Status};
use relayd_sessions::{FlowKind, Match};

use crate::Stats;
use crate::base::metering::Metering;
use crate::dataplane::udp::UdpEnv;

pub(super) struct Program {
    forwarding: Arc<Forwarding>,
    metering: Arc<Metering>,
}

impl Program {
    /// Unless it `is_required`, an interface that refuses the program is only left out.
    pub fn load(ports: &[(SocketAddr, Match)], is_required: bool, env: &UdpEnv) -> Result<Self, String> {
        let ports: Vec<_> = ports.iter().map(|&(address, matches)| Port { address, matches }).collect();
        let clock = env.core.clock;
        let loaded = Forwarding::load(&ports, KERNEL_FLOWS.min(env.budget.udp_sessions), move || clock.now());
        // aya has parsed all of the kernel's type information.
        relayd_runtime::host::trim_heap();
        let forwarding = Arc::new(loaded.map_err(|error| error.to_string())?);
        if let (Err(error), true) = (forwarding.attach(), is_required) {
            return Err(error.to_string());
        }
        env.core.table.flows.subscribe(Arc::<Forwarding>::downgrade(&forwarding));
        Ok(Self { forwarding, metering: env.metering.clone() })
    }

    pub fn drop_capabilities(is_loaded: bool) {
        relayd_kernel::drop_spent_capabilities(is_loaded);
    }

    pub fn add_port(&self, address: SocketAddr, matches: Match) {
        self.forwarding.add_port(&Port { address, matches });
    }

    pub fn remove_port(&self, port: u16) {
        self.forwarding.remove_port(port);
    }

    pub fn describe(&self) -> (String, Option<String>) {
        let Status { interfaces, problem } = self.forwarding.status();
        let summary = match interfaces.is_empty() {
            true => "not in use, because no Ethernet interface with an address has the program".into(),
            false => format!("in use on {}", interfaces.join(", ").escape_debug()),
        };
        (
            summary,
            problem.map(|cause| format!("{}. The shards forward what comes by it.", cause.escape_debug())),
        )
    }

    pub async fn maintain(&self) {
        let mut policies = self.metering.watch_policies();
        let follow_policies = async {
            while policies.changed().await.is_ok() {
                self.forwarding.poll_soon();
            }
        };
        tokio::join!(self.forwarding.maintain(&self.metering.limiter), follow_policies);
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        let flows = self.forwarding.count(|kind, volume| {
            stats.kernel_forwarded.add(volume);
            match kind {
                FlowKind::PeerRelay => stats.peer_relay_forwarded.add(volume),
                FlowKind::Hub => stats.wireguard_hub_forwarded.add(volume),
                FlowKind::Forward => stats.wireguard_forwarded.add(volume),
            }
        });
        stats.kernel_flows = flows as u64;
    }

    pub fn detach(&self) {
        self.forwarding.detach(&self.metering.limiter);
    }
}
