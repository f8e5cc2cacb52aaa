//! Joins `relayd-kernel` to the session table, the rates and the counts.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::kernel::KERNEL_FLOWS;
use relayd_kernel::{Forwarding, Keeper, Status};
use relayd_sessions::FlowKind;

use crate::Stats;
use crate::base::metering::Metering;
use crate::dataplane::udp::UdpEnv;

pub(super) struct Program {
    forwarding: Arc<Forwarding>,
    metering: Arc<Metering>,
}

impl Program {
    /// Also returns the work that keeps it going. Unless it `is_required`, an interface that refuses the program is
    /// only left out.
    pub fn load(
        ports: &[SocketAddr],
        is_required: bool,
        env: &UdpEnv,
    ) -> Result<(Self, impl Future<Output = ()>), String> {
        let relay = BuildHasherDefault::<DefaultHasher>::new().hash_one(ports.first()) as u32;
        let clock = env.core.clock;
        let loaded = Keeper::load(relay, KERNEL_FLOWS.min(env.budget.udp_sessions), move || clock.now());
        // aya has parsed all of the kernel's type information.
        relayd_runtime::host::trim_heap();
        let mut keeper = loaded.map_err(|error| error.to_string())?;
        if let (Err(error), true) = (keeper.attach(), is_required) {
            return Err(error.to_string());
        }
        let forwarding = keeper.forwarding.clone();
        env.core.table.flows.subscribe(Arc::<Forwarding>::downgrade(&forwarding));
        let program = Self { forwarding: forwarding.clone(), metering: env.metering.clone() };
        let mut policies = env.metering.watch_policies();
        let follow_policies = async move {
            while policies.changed().await.is_ok() {
                forwarding.poll_soon();
            }
        };
        Ok((program, async {
            tokio::join!(keeper.run(&env.metering.limiter, &env.core.offloads), follow_policies);
        }))
    }

    pub fn drop_capabilities(keeps_program: bool) {
        relayd_kernel::drop_spent_capabilities(keeps_program);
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

    pub fn stop(&self) {
        self.forwarding.stop(&self.metering.limiter);
    }
}
