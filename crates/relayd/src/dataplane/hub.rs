//! The WireGuard hub: joins its logic to a port and to the session table.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_runtime::spawn_vital;
use relayd_runtime::udp::Train;
use relayd_sessions::{Account, Flow, Match, Who};
use relayd_wire::key::KEY_LEN;
use relayd_wire::wireguard::key_text;
use relayd_wireguard::{Hub, HubDrop, Member, Router, SWEEP};
use serde::{Deserialize, Serialize};

use super::udp::{Batch, Handler, PortSpec, ShardSocket, UdpEnv, UdpPort, UdpService, datagrams};
use crate::base::ledger::{FlowRow, Stamp, StoredPath};
use crate::config::HubOptions;
use crate::{Error, HubMember, NodeKey, Sessions, Stats, Traffic};

pub(super) const NAME: &str = "the WireGuard hub";

pub(crate) struct HubService {
    port: UdpPort<HubDrop>,
    hub: Hub,
    /// In the order of the options: each member's group, and the account of its public key.
    members: Mutex<Vec<(String, Arc<Account>)>>,
    /// The members that the hub itself was last given: all that are not blocked.
    admitted: Mutex<Vec<([u8; KEY_LEN], usize)>>,
    /// A group keeps its number over a reload.
    groups: Mutex<BTreeMap<String, usize>>,
}

#[derive(Deserialize, Serialize)]
struct StoredSession {
    /// Each side's public key, its path, and the index that it sends to.
    sides: [(NodeKey, StoredPath, u32); 2],
    expires: Stamp,
}

impl HubService {
    pub fn bind(options: &HubOptions, env: &UdpEnv) -> Result<Arc<Self>, Error> {
        let spec = PortSpec { name: NAME, label: "wireguard_hub", forwards: true, may_fragment: true };
        let port = UdpPort::bind(spec, Some(options.listen), env)?;
        let hub = Hub::new(std::iter::empty()).with_room_for(env.budget.udp_sessions).with_flows(
            env.core.table.flows.clone(),
            port.address.unwrap_or(options.listen),
            Vec::new(),
        );
        let service = Self {
            port,
            hub,
            members: Mutex::default(),
            admitted: Mutex::default(),
            groups: Mutex::default(),
        };
        service.set_members(options);
        service.restore();
        Ok(Arc::new(service))
    }

    pub fn address(&self) -> Option<SocketAddr> {
        self.port.address
    }

    pub fn set_members(&self, options: &HubOptions) {
        let mut groups = self.groups.lock();
        let wanted: BTreeSet<_> = options.members.iter().map(|member| &member.group).collect();
        // No new group takes a number that is only now being given up, or a member could slip into it unnoticed.
        let taken: BTreeSet<_> = groups.values().copied().collect();
        let mut free = (0..).filter(|number| !taken.contains(number));
        groups.retain(|name, _| wanted.contains(name));
        let mut listed = Vec::new();
        for member in &options.members {
            let tenant: Arc<str> = member.group.as_str().into();
            let payer =
                self.port.env.core.table.account(NodeKey::from_bytes(member.key), Some(tenant.clone()));
            payer.set_default_tenant(tenant);
            payer.set_default_machine(member.machine.clone());
            groups.entry(member.group.clone()).or_insert_with(|| free.next().unwrap_or_default());
            listed.push((member.group.clone(), payer));
        }
        *self.members.lock() = listed;
        drop(groups);
        self.apply_blocks();
    }

    /// Takes out the members that are blocked, and puts back those that no longer are.
    pub fn apply_blocks(&self) {
        let core = &self.port.env.core;
        let groups = self.groups.lock();
        let admit = |(group, payer): &(String, Arc<Account>)| {
            let group = *groups
                .get(group)
                .filter(|_| core.ledger.blocks.refusal(&payer.who(), core.clock.now()).is_none())?;
            Some(Member { key: *payer.key.as_bytes(), group, payer: payer.clone() })
        };
        let members: Vec<_> = self.members.lock().iter().filter_map(admit).collect();
        let admitted: Vec<_> = members.iter().map(|member| (member.key, member.group)).collect();
        if std::mem::replace(&mut *self.admitted.lock(), admitted.clone()) != admitted {
            self.hub.set_members(members);
        }
    }

    /// The members that are being called and do not answer, each with the first and the latest call.
    pub fn unanswered_calls(&self) -> Vec<(String, [Moment; 2])> {
        let numbers = self.hub.numbers();
        let calls = self.hub.unanswered_calls();
        let of_member = |(_, account): &(String, Arc<Account>)| {
            let calls = (*calls.get(*numbers.get(account.key.as_bytes())?)?)?;
            Some((member_name(&account.who()), calls))
        };
        self.members.lock().iter().filter_map(of_member).collect()
    }

    fn restore(&self) {
        let core = &self.port.env.core;
        let flows: Vec<StoredSession> =
            self.port.name.iter().flat_map(|name| core.ledger.take_flows(name)).collect();
        let numbers = self.hub.numbers();
        let restore = |session: &&StoredSession| {
            let sides = session
                .sides
                .map(|(key, path, index)| Some((*numbers.get(key.as_bytes())?, path.into(), index)));
            let [Some(first), Some(second)] = sides else { return false };
            self.hub.restore([first, second], core.ledger.epoch.moment(session.expires), core.clock.now())
        };
        let restored = flows.iter().filter(restore).count();
        if !flows.is_empty() {
            tracing::info!(restored, stored = flows.len(), "hub sessions carry on");
        }
    }
}

/// Its name, or else its key as WireGuard writes it.
pub(crate) fn member_name(who: &Who) -> String {
    who.key.filter(|_| who.machine.is_none()).map_or_else(|| who.name(), |key| key_text(key.as_bytes()))
}

impl UdpService for HubService {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        if let Some((socket, receiver)) = ShardSocket::take(&self.port, shard)? {
            spawn_vital(move || async move {
                let handler = HubHandler { router: Router::new(&self.hub) };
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

    fn row(&self, flow: &Flow) -> Option<FlowRow> {
        let side = |side: usize| match flow.legs[side].matches {
            Match::WireGuardIndex(index) => Some((*flow.keys.get(side)?, flow.legs[side].path.into(), index)),
            _ => None,
        };
        let expires = self.port.env.core.ledger.epoch.stamp(flow.expires?);
        Some(FlowRow::new(self.port.name.as_ref()?, &StoredSession { sides: [side(0)?, side(1)?], expires }))
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.wireguard_hub_sessions = self.hub.sessions(self.port.env.core.clock.now()) as u64;
        stats.wireguard_hub_forwarded = self.port.total(|counters| &counters.forwarded);
        self.port.add_drops(stats);
    }

    fn add_sessions(&self, sessions: &mut Sessions) {
        let numbers = self.hub.numbers();
        let addresses = self.hub.addresses();
        sessions.hub_members.extend(self.members.lock().iter().map(|(group, account)| HubMember {
            public_key: key_text(account.key.as_bytes()),
            machine: account.machine(),
            group: group.clone(),
            address: numbers.get(account.key.as_bytes()).and_then(|&number| *addresses.get(number)?),
            received: Traffic::of(&account.relayed),
        }));
    }

    fn disconnect(&self, key: &NodeKey) -> bool {
        self.hub.numbers().get(key.as_bytes()).is_some_and(|&member| self.hub.disconnect(member))
    }
}

struct HubHandler<'s> {
    router: Router<'s>,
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
                if delivery.payer().is_none_or(|payer| batch.charge(payer, run, segment)) {
                    delivery.record(datagrams(run, segment), run.len() as u64, batch.now);
                    for path in delivery.to {
                        batch.forward(path, run, segment);
                    }
                }
            }
        }
    }
}
