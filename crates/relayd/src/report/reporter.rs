//! Takes snapshots. Only this and the monitor of problems read the running services.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::operator::STATUS_ROWS;
use relayd_common::{Moment, Reason, Tally};
use relayd_sessions::{Connection, Flow, FlowKind};
use relayd_wire::finding::Finding;

use super::snapshot::{Facts, KeyCounts, MemoryPart, Process, Snapshot};
use crate::base::identity::Identity;
use crate::base::process;
use crate::control::Control;
use crate::control::mesh::introduction::{self, Introduction};
use crate::dataplane::derp::Derp;
use crate::dataplane::{UdpServices, member_name};
use crate::edge::front_door::Edge;
use crate::{
    ClientSession, DerpMap, EndpointSession, FlowSession, NodeKey, ProxyHeader, Sessions, Stats, Traffic,
};

/// How long a flow may be silent and still count as the path in use.
pub(super) const PATH_IN_USE: Duration = Duration::from_secs(10);

relayd_common::reasons! {
    /// Why the admin listener refused a request or closed a connection.
    pub(crate) enum AdminRefusal {
        Token = "token",
        Browser = "browser",
        Malformed = "malformed",
        Timeout = "timeout",
        Crowded = "crowded",
        MemoryBudget = "memory_budget",
    }
}

/// How much a snapshot holds. Each costs more than the one before, and includes it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Detail {
    Counts,
    /// Reads `/proc`, and lists the mesh links, the tailnets and the forwarded ports.
    Process,
    /// Walks every key, connection and endpoint.
    Sessions,
}

pub(crate) struct Reporter {
    pub facts: Arc<Facts>,
    pub identity: Arc<Identity>,
    pub derp: Arc<Derp>,
    pub udp: Arc<UdpServices>,
    pub control: Control,
    pub edge: Arc<Edge>,
    pub admin_refusals: Tally<AdminRefusal>,
    pub notes: Mutex<Notes>,
}

/// What no service keeps.
#[derive(Clone, Default)]
pub(crate) struct Notes {
    /// The relay's own entry, without its pin.
    pub map: Option<DerpMap>,
    /// The settings that the last reload could not change.
    pub needs_restart: Vec<&'static str>,
    /// Why the last reload was refused.
    pub refused_reload: Option<String>,
    pub problems: Vec<Finding>,
    pub seen_at: BTreeSet<&'static str>,
}

impl Reporter {
    pub fn snapshot(&self, detail: Detail) -> Snapshot {
        let at = self.derp.core.clock.now();
        let part = |(name, share): (_, &relayd_common::Share)| MemoryPart {
            name,
            budget: share.limit(),
            charged: share.used(),
        };
        let Notes { map, needs_restart, problems, seen_at, .. } = self.notes.lock().clone();
        let map = map.map(|map| map.pinned(&self.identity.pins()));
        let usage = self.derp.core.ledger.usage(self.derp.core.now());
        let (key_rate, quotas) = (usage.rules.each_tenant.key_rate, usage.running_out());
        let limits = usage.rules.groups.iter().zip(&usage.groups).zip(1..);
        let limit_quotas =
            limits.filter_map(|(((_, rules), &used), place)| Some((place, used, rules.quota?))).collect();
        drop(usage);
        Snapshot {
            at,
            facts: self.facts.clone(),
            stats: self.stats(),
            sessions: self.sessions(detail, at),
            keys: if detail == Detail::Sessions { self.count_keys() } else { KeyCounts::default() },
            derp: self.derp.counts(),
            gone_notices: self.derp.core.table.gone_notices.get(),
            on_old_entry: self
                .identity
                .rotation()
                .filter(|_| detail == Detail::Sessions)
                .map(|rotation| self.unaware_of(rotation)),
            seen_at,
            arrivals: self.edge.arrivals.clone(),
            stun_replies: self.udp.stun.replies_by_family(),
            bootstrap_dns: self.edge.bootstrap.counts(),
            admission: self.control.admission.describe(),
            verifiers_down: self.control.admission.verifiers_down(),
            admission_checks: self.control.admission.counts().collect(),
            admin_refusals: AdminRefusal::ALL
                .iter()
                .map(|&why| (why.label(), self.admin_refusals.get(why)))
                .collect(),
            key_rate,
            quotas,
            limit_quotas,
            mesh: if detail >= Detail::Process { self.control.mesh.health() } else { Default::default() },
            unready: if detail >= Detail::Process { self.unready() } else { None },
            is_draining: self.derp.core.is_draining(),
            database: self.control.fleet.as_ref().map(|fleet| fleet.trouble()),
            store: self.derp.core.ledger.trouble(),
            unlisted_keys: self.control.admission.unlisted_keys(),
            turned_away: self.derp.shares.turned_away.get(),
            rate_pauses: self.derp.metering.pauses.get(),
            usage_save_failures: self.derp.core.ledger.save_failures.get(),
            derp_url: map.as_ref().and_then(|map| map.url(self.identity.tls.is_some())),
            map,
            pin: self.identity.pins().first().map(|served| served.pin.clone()),
            memory: self.derp.shares.parts().map(part).collect(),
            proxy_protocol: self.edge.proxies.options().header == Some(ProxyHeader::ProxyProtocol),
            needs_restart,
            problems,
            advertised: self.udp.peer_relay.advertised(),
            blocks: self.derp.core.ledger.blocks.list(at),
            kernel: self.udp.kernel.condition(),
            offloads: self.derp.core.offloads.describe(),
            room: self.derp.shares.condition(self.identity.tls.is_some()),
            process: if detail >= Detail::Process { read_process() } else { Process::default() },
        }
    }

    /// Why it should be sent no clients.
    pub fn unready(&self) -> Option<&'static str> {
        let lacks_certificate = self
            .identity
            .certificate_health()
            .is_some_and(|it| it.valid.is_none_or(|valid| !valid.contains(&0)));
        let reasons = [
            (self.derp.core.is_draining(), "draining"),
            (lacks_certificate, "no valid certificate"),
            (!self.control.admission.is_ready(), "in no tailnet yet"),
            (self.control.mesh.health().is_shut_out, "refused by its mesh peers"),
        ];
        reasons.into_iter().find_map(|(applies, why)| applies.then_some(why))
    }

    /// The page by which the servers of the region learn of this one.
    pub fn introduce(&self, challenge: &str) -> Option<String> {
        let pinned = self.identity.pins().pop();
        let entry = self.notes.lock().map.clone()?.pinned(&self.identity.pins());
        introduction::page(
            &Introduction { entry, pinned, challenge: challenge.into() },
            &self.control.mesh.keys(),
        )
    }

    fn stats(&self) -> Stats {
        let mut stats = Stats::default();
        self.derp.add_stats(&mut stats);
        self.udp.add_stats(&mut stats);
        self.control.directory.add_stats(&mut stats);
        self.control.allocator.add_stats(&mut stats);
        self.derp.metering.add_stats(&mut stats);
        stats.certificate_days_left = self.identity.certificate_days_left();
        stats
    }

    fn sessions(&self, detail: Detail, now: Moment) -> Sessions {
        let mut sessions = Sessions::default();
        if detail >= Detail::Process {
            sessions.mesh = self.control.mesh.links();
            sessions.tailnets = self.control.directory.sessions();
            for port in self.udp.forwards.all() {
                port.add_sessions(&mut sessions);
            }
        }
        if detail == Detail::Sessions {
            let table = &self.derp.core.table;
            sessions.forwarded_ports.clear();
            for service in self.udp.all() {
                service.add_sessions(&mut sessions);
            }
            let flows = table.flows.all().into_iter().filter(|flow| flow.kind != FlowKind::PeerRelay);
            sessions.flows = flows.map(|flow| describe_flow(&flow, now)).collect();
            sessions.endpoints = self.udp.peer_relay.endpoints(now);
            sessions.endpoint_history = self.udp.peer_relay.history.records(now);
            let relaying = sessions.endpoints.iter().filter(|endpoint| is_in_use(endpoint));
            let on_peer_relay = relaying.flat_map(|endpoint| table.endpoints.parties(endpoint.vni)).collect();
            let connections = table.connections().into_iter();
            sessions.clients = connections
                .map(|(connection, active)| {
                    describe(&connection, self.derp.shard_of(&connection), active, &on_peer_relay, now)
                })
                .collect();
            sessions.links = super::links::describe(table, &self.udp.peer_relay, now);
            sessions.clients.sort_by_key(|client| (client.key, client.age));
        }
        sessions
    }

    /// Mesh peers learn a new certificate by themselves.
    fn unaware_of(&self, rotation: u32) -> Vec<String> {
        let connections = self.derp.core.table.connections().into_iter().map(|(connection, _)| connection);
        let unaware =
            connections.filter(|it| !it.is_mesh() && !it.flags.own && it.flags.rotation != Some(rotation));
        unaware.take(STATUS_ROWS).map(|it| it.account.who().name()).collect()
    }

    fn count_keys(&self) -> KeyCounts {
        let mut keys = KeyCounts::default();
        for account in self.derp.core.table.accounts() {
            keys.not_ideal += account.connections().iter().filter(|it| it.flags.not_ideal).count();
            let connections = account.connections().len();
            keys.local += usize::from(connections > 0);
            keys.remote +=
                usize::from(connections == 0 && account.route().is_some_and(|route| route.is_uplink()));
            if connections > 1 {
                keys.duplicated += 1;
                keys.duplicates += connections;
            }
        }
        keys
    }
}

/// An endpoint outlives its use by minutes.
pub(super) fn is_in_use(endpoint: &EndpointSession) -> bool {
    endpoint.stage() == "relaying" && endpoint.sides.iter().all(|side| side.idle < Some(PATH_IN_USE))
}

fn describe_flow(flow: &Flow, now: Moment) -> FlowSession {
    let [first, second] = &flow.legs;
    let first_name = match flow.kind {
        FlowKind::Forward => first.path.remote.to_string(),
        _ => member_name(&first.payer.who()),
    };
    FlowSession {
        service: flow.kind.label(),
        tenant: first.payer.tenant().as_deref().map(str::to_owned),
        names: [first_name, member_name(&second.payer.who())],
        addresses: [first.path.remote, second.path.remote],
        received: [0, 1].map(|side| Traffic::of(flow.activity.received(side))),
        idle: now.since(flow.activity.last_seen(0).max(flow.activity.last_seen(1))),
        id: flow.id,
    }
}

fn describe(
    connection: &Connection,
    shard: usize,
    active: bool,
    on_peer_relay: &HashSet<NodeKey>,
    now: Moment,
) -> ClientSession {
    ClientSession {
        key: connection.account.key,
        machine: connection.account.machine(),
        last_peer: connection.last_peer().map(|peer| peer.generation()),
        address: connection.address,
        tenant: connection.account.tenant().as_deref().map(str::to_owned),
        admission: connection.account.pass().map(|pass| pass.admitted_by.label()),
        shard,
        tls: connection.flags.tls.label(),
        age: now.since(connection.since),
        home: connection.is_home(),
        active,
        received: Traffic::of(&connection.received),
        sent: Traffic::of(&connection.sent),
        generation: connection.route.generation(),
        is_mesh: connection.is_mesh(),
        on_peer_relay: on_peer_relay.contains(&connection.account.key),
    }
}

fn read_process() -> Process {
    Process {
        open_files: process::open_files(),
        file_limit: process::file_limit(),
        resident_bytes: process::memory_bytes("VmRSS:"),
        virtual_bytes: process::memory_bytes("VmSize:"),
        cpu_seconds: process::cpu_seconds(),
    }
}
