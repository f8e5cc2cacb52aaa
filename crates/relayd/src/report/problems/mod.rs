//! The one list of problems. The monitor gathers evidence, and each other file has rules that touch no socket or clock.

mod addresses;
mod arrivals;
mod binds;
mod finding;
mod map;
mod services;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::problems::RECENT;
use relayd_common::text::printable;
use relayd_common::{Moment, Reason};
use relayd_sessions::{AdmittedBy, EndpointEnd, FlowKind};
use relayd_wire::finding::{Finding, Severity};

use self::arrivals::{Evidence, Members, Watch};
use self::binds::UDP_PROOF;
use self::finding::PROBLEMS_OF_A_KIND;
pub(super) use self::finding::{Kind, list};
use super::reporter::{Detail, Reporter};
use super::snapshot::Snapshot;
use crate::{EndpointSession, EndpointSide, Problem};

/// How long a STUN request counts. An idle node asks seldom.
const STUN_EVIDENCE: Duration = Duration::from_secs(10 * 60);

pub(crate) struct Monitor {
    reporter: Arc<Reporter>,
    memory: Mutex<Memory>,
}

#[derive(Default)]
struct Memory {
    /// Since when each problem has stood, and its evidence, by kind and subject.
    raised: BTreeMap<(String, String), (Moment, String)>,
    tailnets: HashMap<Arc<str>, Watch>,
    turned_away: Rising,
    overflows: Rising,
}

/// A counter, and when it was last seen to rise.
#[derive(Default)]
struct Rising(u64, Moment);

impl Rising {
    fn is_recent(&mut self, count: u64, now: Moment) -> bool {
        if count > self.0 {
            *self = Self(count, now);
        }
        now.since(self.1) < RECENT
    }
}

impl Monitor {
    pub fn new(reporter: Arc<Reporter>) -> Arc<Self> {
        Arc::new(Self { reporter, memory: Mutex::default() })
    }

    /// Brings the list up to date, logs what has changed, and returns it.
    pub fn look(&self) -> Vec<Problem> {
        let mut memory = self.memory.lock();
        let snapshot = self.reporter.snapshot(Detail::Process);
        let mut findings = services::of_snapshot(&snapshot);
        findings.extend(self.of_clients(&snapshot, &mut memory));
        findings.extend(self.of_binds(&snapshot));
        findings.extend(self.of_services(snapshot.at));
        let has_flows = FlowKind::ALL.iter().any(|&kind| self.reporter.derp.core.table.flows.count(kind) > 0);
        findings.extend(of_counters(&snapshot, has_flows, &mut memory));
        let problems = memory.raise(findings, snapshot.at);
        let listed = problems.iter().map(problem).collect();
        self.reporter.notes.lock().problems = problems;
        listed
    }

    pub(super) fn listed_in(&self, tailnet: &str) -> Option<u32> {
        self.memory.lock().tailnets.get(tailnet)?.listed_in
    }

    fn of_clients(&self, snapshot: &Snapshot, memory: &mut Memory) -> Vec<Finding> {
        let Reporter { derp, udp, identity, control, .. } = &*self.reporter;
        let mut clients: Vec<IpAddr> = Vec::new();
        let mut members = HashMap::<Arc<str>, Members>::new();
        // Mesh peers, the doctor's guests and the relay's own nodes have no pass.
        for (account, pass) in derp.core.table.accounts().iter().filter_map(|it| Some((it, it.pass()?))) {
            for connection in account.connections().iter().filter(|connection| !connection.flags.own) {
                clients.push(connection.address.ip().to_canonical());
                if let Some(tailnet) = pass.tenant.clone().filter(|_| pass.admitted_by == AdmittedBy::Netmap)
                {
                    let members = members.entry(tailnet).or_default();
                    members.newest = members.newest.max(Some(connection.since));
                    members.packets +=
                        if connection.is_home() { connection.received.packets.get() } else { 0 };
                }
            }
        }
        // The doctor's own calls show nothing.
        let is_foreign =
            |ip: IpAddr| !ip.is_loopback() && !snapshot.advertised.iter().any(|own| own.ip() == ip);
        let mut seen_at = BTreeSet::from_iter(clients.iter().copied().any(is_foreign).then_some("DERP"));
        for flow in derp.core.table.flows.all() {
            seen_at.extend(is_foreign(flow.legs[0].path.remote.ip()).then_some(flow.kind.label()));
            let sides = if flow.kind == FlowKind::Forward { 1 } else { 2 };
            clients.extend(flow.legs[..sides].iter().map(|leg| leg.path.remote.ip()));
        }
        let askers = udp.stun.askers.since(snapshot.at - STUN_EVIDENCE);
        seen_at.extend((!askers.is_empty()).then_some("STUN"));
        self.reporter.notes.lock().seen_at = seen_at;
        let everyone = [&clients[..], &askers].concat();

        let routes = ["route", "ipv6_route"].map(|table| {
            let text = (!everyone.is_empty()).then(|| fs::read_to_string(format!("/proc/net/{table}")));
            text.and_then(Result::ok).unwrap_or_default()
        });
        let mut findings =
            Vec::from_iter(addresses::gateway(&addresses::default_gateways(&routes.concat()), &everyone));
        if snapshot.facts.addresses.peer_relay.is_some() {
            findings.extend(addresses::advertised(&snapshot.advertised, identity.host.as_ref(), &clients));
        }

        let mut watches = std::mem::take(&mut memory.tailnets);
        let Some(own) = &snapshot.map else { return findings };
        for view in control.directory.views().into_iter().filter(|view| view.is_current) {
            let comparison = map::compare(own, &identity.pins(), &view);
            let evidence = Evidence {
                now: snapshot.at,
                members: members.get(&view.name).copied().unwrap_or_default(),
                last_stun: udp.stun.askers.last_asked(None),
                is_meshed: snapshot.sessions.mesh.iter().any(|link| link.state == "up"),
            };
            let mut watch = watches.remove(&view.name).unwrap_or_default();
            findings.extend(watch.look(&view, comparison, &evidence));
            memory.tailnets.insert(view.name.clone(), watch);
        }
        findings
    }

    fn of_binds(&self, snapshot: &Snapshot) -> Vec<Finding> {
        let Reporter { derp, udp, .. } = &*self.reporter;
        let Some(listener) = snapshot.facts.addresses.peer_relay else { return Vec::new() };
        let now = snapshot.at;
        let side = |side: &EndpointSide| {
            let account = side.node_key.and_then(|key| derp.core.table.find(&key));
            let connection = account.and_then(|account| account.connections().pop());
            binds::Side {
                name: connection.as_ref().map(|connection| connection.account.who().name()),
                is_bound: side.address.is_some(),
                reaches_stun: connection
                    .is_some_and(|it| now.since(udp.stun.askers.last_asked(Some(&it.address))) < UDP_PROOF),
            }
        };
        let attempt = |(end, endpoint): (Moment, EndpointSession)| {
            endpoint.requester.map(|_| binds::Attempt {
                since: end - endpoint.age,
                sides: endpoint.sides.each_ref().map(side),
            })
        };
        let records = udp.peer_relay.history.records(now).into_iter();
        let failed =
            records.filter(|record| record.age < RECENT && record.reason == EndpointEnd::NeverBound.label());
        let ended = failed.filter_map(|record| Some((now - record.age, record.endpoint?)));
        let live = udp.peer_relay.endpoints(now).into_iter().map(|endpoint| (now, endpoint));
        let attempts: Vec<_> = live.chain(ended).filter_map(attempt).collect();
        binds::check(&attempts, udp.peer_relay.last_bind(), listener.port(), &snapshot.advertised, now)
    }

    fn of_services(&self, now: Moment) -> Vec<Finding> {
        let Reporter { udp, identity, notes, .. } = &*self.reporter;
        let mut findings = identity.certificate_health().map(services::certificate).unwrap_or_default();
        let calls = udp.hub.iter().flat_map(|hub| hub.unanswered_calls());
        findings.extend(calls.filter_map(|(name, calls)| services::hub_member(&name, calls, now)));
        findings.extend(notes.lock().refused_reload.as_ref().map(|why| {
            let cause = "The relay runs on with its old options, and no key was revoked.";
            Kind::RefusedReload.warning(
                "",
                format!("a reload was refused: {why}"),
                cause,
                "Correct that, and reload.",
            )
        }));
        findings
    }
}

fn of_counters(
    Snapshot { stats, room, turned_away, at, .. }: &Snapshot,
    has_flows: bool,
    memory: &mut Memory,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    if memory.turned_away.is_recent(*turned_away, *at) {
        findings.push(Kind::Memory.warning(
            "",
            format!("clients are being turned away, at {}", room.seen),
            "The memory budget, or the open-file limit, is spent.",
            "If the clients are yours, give the relay more memory or raise LimitNOFILE.",
        ));
    }
    // Anyone can flood a port. That is a problem only where it costs clients their datagrams.
    let overflows =
        stats.drops.iter().filter(|row| row.reason.ends_with("_buffer_full") && row.service != "stun");
    if memory.overflows.is_recent(overflows.map(|row| row.packets).sum(), *at) && has_flows {
        findings.push(Kind::UdpDrops.warning(
            "",
            "datagrams find a socket's buffer full",
            "Bursts are larger than the buffer, or the relay is short of CPU. Linux also counts here a bad checksum, and what an IPsec policy refuses.",
            "Raise udp-buffer. If it goes on all the time, add CPU.",
        ));
    }
    findings
}

impl Memory {
    fn raise(&mut self, mut findings: Vec<Finding>, now: Moment) -> Vec<Finding> {
        findings.sort_by_key(|finding| (Reverse(finding.severity), Kind::of(finding).map(Kind::index)));
        let mut before = std::mem::take(&mut self.raised);
        let mut problems = Vec::new();
        for finding in
            findings.chunk_by(|a, b| a.kind == b.kind).flat_map(|alike| alike.iter().take(PROBLEMS_OF_A_KIND))
        {
            let id = (finding.kind.clone(), finding.subject.clone());
            let earlier = before.remove(&id).map(|(since, _)| since);
            match (earlier, finding.severity) {
                (Some(_), _) => {}
                (None, Severity::Fail) => {
                    tracing::error!(kind = finding.kind, "problem: {}", problem(finding))
                }
                (None, _) => tracing::warn!(kind = finding.kind, "problem: {}", problem(finding)),
            }
            let since = earlier.unwrap_or(now);
            self.raised.insert(id, (since, finding.seen.clone()));
            problems.push(Finding { age_seconds: now.since(since).as_secs(), ..finding.clone() });
        }
        for ((kind, _), (_, seen)) in before {
            tracing::info!(kind, "problem cleared: {}", printable(&seen));
        }
        problems
    }
}

/// A finding as the library shows it.
fn problem(finding: &Finding) -> Problem {
    let Finding { severity, seen, cause, fix, age_seconds, .. } = finding.clone();
    let kind = Kind::of(finding).map_or("", Kind::label);
    Problem {
        kind,
        is_failure: severity == Severity::Fail,
        seen,
        cause,
        fix,
        age: Duration::from_secs(age_seconds),
    }
}
