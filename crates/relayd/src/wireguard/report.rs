use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::Moment;
use relayd_wire::wireguard::key_text;

use super::WireGuard;
use crate::{Stats, Traffic};

/// One forwarded port.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ForwardedPort {
    /// The address that it has bound.
    pub listen: SocketAddr,
    /// The target as it was configured.
    pub target: String,
    /// Where datagrams go now. `None` until the target's name resolves.
    pub address: Option<SocketAddr>,
    /// The clients that have a session.
    pub clients: usize,
}

/// One member of the WireGuard hub.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HubMember {
    /// Its public key, in base64.
    pub public_key: String,
    /// Its group.
    pub group: String,
    /// Where its last handshake was confirmed.
    pub address: Option<SocketAddr>,
    /// The data that it sent through the relay.
    pub received: Traffic,
}

impl WireGuard {
    pub fn forwarded_ports(&self) -> Vec<ForwardedPort> {
        let describe = |forward: &std::sync::Arc<super::Forward>| ForwardedPort {
            listen: forward.listen,
            target: forward.target.name.clone(),
            address: forward.target.address(),
            clients: forward.shards.iter().map(|shard| shard.clients.load(Relaxed)).sum(),
        };
        self.forwards.iter().map(describe).collect()
    }

    pub fn hub_members(&self) -> Vec<HubMember> {
        let members = self.hub.iter().flat_map(|hub| hub.members.iter().zip(hub.logic.addresses()));
        members
            .map(|((group, account), address)| HubMember {
                public_key: key_text(account.key.as_bytes()),
                group: group.clone(),
                address,
                received: Traffic::of(&account.relayed),
            })
            .collect()
    }

    pub fn add_stats(&self, now: Moment, stats: &mut Stats) {
        for shard in self.forwards.iter().flat_map(|forward| &forward.shards) {
            stats.wireguard_forward_clients += shard.clients.load(Relaxed) as u64;
            stats.wireguard_forwarded.add(&shard.counters.forwarded);
            shard.counters.add_drops("wireguard_forward", stats);
        }
        if let Some(hub) = &self.hub {
            stats.wireguard_hub_sessions = hub.logic.sessions(now) as u64;
            for counters in &hub.shards {
                stats.wireguard_hub_forwarded.add(&counters.forwarded);
                counters.add_drops("wireguard_hub", stats);
            }
        }
    }
}
