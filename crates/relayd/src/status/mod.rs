//! One picture of the whole relay, for the status page, `relayd status` and `relayd doctor`.

mod host;
mod talkers;
mod timeline;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::operator::{SAMPLE, STATUS_ROWS};
use relayd_wire::status::{Client, Drops, Listeners, Status, Tailnet, Tenant, Usage};

use self::talkers::Rates;
use self::timeline::Timeline;
use crate::context::Context;
use crate::{Addresses, DerpMap, MeshLink, MonthlyUsage, Stats, TailnetSession, admission};

#[derive(Default)]
pub(crate) struct Observer {
    timeline: Mutex<Timeline>,
    rates: Rates,
}

impl Observer {
    pub async fn keep_sampling(&self, context: &Context) {
        loop {
            let stats = Stats::gather(context);
            self.timeline.lock().note(&stats, context.clock.now());
            tokio::time::sleep(SAMPLE).await;
        }
    }

    /// Takes a second if nobody has asked lately, since a rate needs two looks.
    pub async fn status(&self, context: &Context) -> Status {
        let talkers::Activity { mut clients, mut endpoints, top_talkers } = self.rates.measure(context).await;
        let (stats, now) = (Stats::gather(context), context.clock.now());
        let (client_count, endpoint_count) = (clients.len(), endpoints.len());
        let (tenants, host) = (tenants(&stats, &clients), host::conditions(context, &stats, &clients));
        clients.truncate(STATUS_ROWS);
        endpoints.truncate(STATUS_ROWS);
        let Addresses { derp, stun, peer_relay, wireguard_hub, .. } = context.addresses;
        let map = DerpMap::new(&context.settings, context.addresses, &context.identity).ok();
        Status {
            version: env!("CARGO_PKG_VERSION").into(),
            uptime_seconds: now.since(Moment::START).as_secs(),
            server_key: context.identity.key.node_key(),
            derp_url: map.and_then(|map| map.url(context.identity.tls.is_some())),
            pin: context.identity.pin(),
            certificate_days_left: stats.certificate_days_left,
            listeners: Listeners { derp, stun, peer_relay, wireguard_hub },
            proxy_protocol: context.settings.proxy_header == Some(crate::ProxyHeader::ProxyProtocol),
            admission: admission::describe(context),
            verifiers_down: context.admission.verifiers_down(),
            history: self.timeline.lock().samples(now),
            usage: usage(&stats.usage),
            mesh: context.mesh.links().into_iter().map(link).collect(),
            tailnets: context.tailnets.sessions().into_iter().map(tailnet).collect(),
            drops: drops(&stats),
            client_count,
            endpoint_count,
            clients,
            endpoints,
            top_talkers,
            tenants,
            host,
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

fn tailnet(session: TailnetSession) -> Tailnet {
    let TailnetSession { name, state, peers, home_region, login_url, problem, missing_grant, .. } = session;
    let missing_grant = missing_grant.map(String::from);
    Tailnet { name, state: state.into(), peers, home_region, login_url, problem, missing_grant }
}

fn drops(stats: &Stats) -> Vec<Drops> {
    let mut rows: Vec<_> = stats.drops.iter().filter(|row| row.packets > 0).collect();
    rows.sort_by_key(|row| Reverse(row.packets));
    rows.iter()
        .map(|row| Drops { service: row.service.into(), reason: row.reason.into(), packets: row.packets })
        .collect()
}
