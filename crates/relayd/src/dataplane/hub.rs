//! The WireGuard hub: joins its logic to a port and to the session table.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use relayd_common::limits::wireguard::SWEEP;
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::Train;
use relayd_sessions::{Account, Match};
use relayd_wire::wireguard::key_text;
use relayd_wireguard::{Hub, HubDrop, Router};

use super::udp::{Batch, Handler, PortSpec, ShardSocket, UdpEnv, UdpPort, UdpService, datagrams};
use crate::config::HubOptions;
use crate::{Error, HubMember, NodeKey, Sessions, Stats, Traffic};

pub(super) const NAME: &str = "the WireGuard hub";

pub(super) struct HubService {
    port: UdpPort<HubDrop>,
    hub: Hub,
    /// Each member's group, and the account of its public key.
    members: Vec<(String, Arc<Account>)>,
}

impl HubService {
    pub fn bind(options: &HubOptions, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        let spec = PortSpec { name: NAME, label: "wireguard_hub", forwards: true };
        let port = UdpPort::bind(spec, Some(options.listen), env)?;
        let table = &env.core.table;
        let mut members = Vec::new();
        for member in &options.members {
            let account = table.account(NodeKey::from_bytes(member.key), None);
            account.set_default_tenant(member.group.as_str().into());
            members.push((member.group.clone(), account));
        }
        let accounts = members.iter().map(|(_, account)| account.clone()).collect();
        let hub = Hub::new(options.members.iter().map(|member| (member.key, member.group_number)))
            .with_room_for(env.budget.udp_sessions)
            .with_flows(table.flows.clone(), port.address.map_or(0, |address| address.port()), accounts);
        Ok(Arc::new(Self { port, hub, members }))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.port.address
    }
}

impl UdpService for HubService {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        if let Some((socket, receiver)) = ShardSocket::take(&self.port, shard)? {
            spawn_vital(move || async move {
                let handler = HubHandler { router: Router::new(&self.hub), members: &self.members };
                socket.serve(&self.port, receiver, handler).await;
            });
        }
        Ok(())
    }

    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            loop {
                tokio::time::sleep(SWEEP).await;
                self.hub.expire(self.port.env.core.clock.now());
            }
        })
    }

    fn forwarding_port(&self) -> Option<(SocketAddr, Match)> {
        Some((self.port.address?, Match::WireGuardIndex(0)))
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.wireguard_hub_sessions = self.hub.sessions(self.port.env.core.clock.now()) as u64;
        stats.wireguard_hub_forwarded = self.port.total(|counters| &counters.forwarded);
        self.port.add_drops(stats);
    }

    fn add_sessions(&self, sessions: &mut Sessions) {
        let members = self.members.iter().zip(self.hub.addresses());
        sessions.hub_members.extend(members.map(|((group, account), address)| HubMember {
            public_key: key_text(account.key.as_bytes()),
            group: group.clone(),
            address,
            received: Traffic::of(&account.relayed),
        }));
    }

    fn disconnect(&self, key: &NodeKey) -> bool {
        let member = self.members.iter().position(|(_, account)| account.key == *key);
        member.is_some_and(|member| self.hub.disconnect(member))
    }
}

struct HubHandler<'s> {
    router: Router<'s>,
    members: &'s [(String, Arc<Account>)],
}

impl Handler for HubHandler<'_> {
    type Drop = HubDrop;

    #[inline]
    fn judge<'a>(&mut self, train: &mut Train<'a>, batch: &mut Batch<'a, HubDrop>) {
        let segment = train.segment;
        match self.router.judge(&train.from, &mut train.bytes, segment, batch.now) {
            (run, Err(why)) => batch.discard(why, run, segment),
            (run, Ok(delivery)) => {
                // A handshake's sender is not known, so nobody pays for it.
                if delivery.sender.is_none_or(|member| batch.charge(&self.members[member].1, run, segment)) {
                    delivery.record(datagrams(run, segment), run.len() as u64, batch.now);
                    delivery.to.iter().for_each(|path| batch.forward(path, run, segment));
                }
            }
        }
    }
}
