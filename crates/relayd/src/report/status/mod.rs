//! One picture of the whole relay, for the status page, `relayd status` and `relayd doctor`.

mod drops;
mod host;
mod search;
mod talkers;

use std::collections::BTreeMap;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::operator::STATUS_ROWS;
use relayd_wire::status::{Client, Forward, Listeners, Status, Tailnet, Tenant, Usage, UsageRow};

pub(crate) use self::search::Search;
use self::talkers::{Rates, SAMPLE, Timeline};
use super::problems::Monitor;
use super::reporter::{Detail, Reporter};
use crate::{Addresses, ForwardedPort, MeshLink, MonthlyUsage, Stats, TailnetSession};

#[derive(Default)]
pub(crate) struct Observer {
    timeline: Mutex<Timeline>,
    rates: Rates,
}

impl Observer {
    pub async fn keep_sampling(&self, reporter: &Reporter) {
        loop {
            let snapshot = reporter.snapshot(Detail::Counts);
            self.timeline.lock().note(&snapshot.stats, snapshot.at);
            tokio::time::sleep(SAMPLE).await;
        }
    }

    /// Takes a second if nobody has asked lately, since a rate needs two looks.
    pub async fn status(
        &self,
        reporter: &Reporter,
        monitor: &Monitor,
        mut machines: Vec<UsageRow>,
        search: &Search,
    ) -> Status {
        monitor.look();
        let (snapshot, activity) = self.rates.measure(|| reporter.snapshot(Detail::Sessions)).await;
        let talkers::Activity { clients, endpoints, flows, pairs, top_talkers } = activity;
        let stats = &snapshot.stats;
        let client_count = clients.len();
        let endpoint_count = endpoints.len();
        let tenants = tenants(stats, &clients);
        let host = host::conditions(&snapshot);
        let flow_count = flows.len();
        machines.truncate(STATUS_ROWS);
        let Addresses { derp, stun, peer_relay, wireguard_hub, .. } = snapshot.facts.addresses;
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: snapshot.at.since(Moment::BOOT).as_secs(),
            server_key: snapshot.facts.server_key,
            derp_url: snapshot.derp_url,
            pin: snapshot.pin,
            certificate_days_left: stats.certificate_days_left,
            listeners: Listeners { derp, stun, peer_relay, wireguard_hub },
            proxy_protocol: snapshot.proxy_protocol,
            admission: snapshot.admission,
            verifiers_down: snapshot.verifiers_down,
            history: self.timeline.lock().samples(snapshot.at),
            usage: usage(&stats.usage),
            mesh: snapshot.sessions.mesh.into_iter().map(link).collect(),
            tailnets: snapshot
                .sessions
                .tailnets
                .into_iter()
                .map(|session| tailnet(session, monitor))
                .collect(),
            drops: drops::describe(stats),
            problems: snapshot.problems,
            advertised: snapshot.advertised,
            forwarded_ports: snapshot.sessions.forwarded_ports.into_iter().map(forward).collect(),
            blocks: snapshot.blocks,
            links: search.first(snapshot.sessions.links),
            flow_count,
            flows: search.first(flows),
            pairs: search.first(pairs),
            machines,
            client_count,
            endpoint_count,
            clients: search.first(clients),
            endpoints: search.first(endpoints),
            top_talkers,
            tenants,
            host,
            fleet: None,
            on_old_entry: snapshot.on_old_entry,
        }
    }
}

fn usage(&MonthlyUsage { bytes, quota }: &MonthlyUsage) -> Usage {
    Usage { bytes, quota }
}

fn tenants(stats: &Stats, clients: &[Client]) -> Vec<Tenant> {
    let mut counts: BTreeMap<_, usize> = stats.tenant_usage.keys().map(|name| (name, 0)).collect();
    for name in clients.iter().filter_map(|client| client.tenant.as_ref()) {
        *counts.entry(name).or_default() += 1;
    }
    let tenant = |(name, clients): (&String, usize)| Tenant {
        name: name.clone(),
        clients,
        usage: stats.tenant_usage.get(name).map(usage).unwrap_or_default(),
    };
    counts.into_iter().map(tenant).collect()
}

fn link(MeshLink { peer, address, state, problem, .. }: MeshLink) -> relayd_wire::status::MeshLink {
    relayd_wire::status::MeshLink { peer, address, state: state.into(), problem }
}

fn tailnet(session: TailnetSession, monitor: &Monitor) -> Tailnet {
    let TailnetSession {
        name, state, peers, home_region, login_url, problem, missing_grant, warnings, ..
    } = session;
    let missing_grant = missing_grant.map(String::from);
    Tailnet {
        listed_in: monitor.listed_in(&name),
        name,
        state: state.into(),
        peers,
        home_region,
        login_url,
        problem,
        missing_grant,
        warnings,
    }
}

fn forward(ForwardedPort { listen, target, clients, .. }: ForwardedPort) -> Forward {
    Forward { listen, target, clients }
}
