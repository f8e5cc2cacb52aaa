//! How endpoints begin and end, and why recent ones did.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use relayd_common::limits::node::ENDPOINT_HISTORY;
use relayd_common::limits::operator::REFUSAL_LINES;
use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_common::{Bucket, Moment, Reason, Tally};
use relayd_peer::{Binder, Forwarder, PeerDrop};
use relayd_runtime::spawn_vital;
use relayd_sessions::{Account, AllocateError, Allocation, EndpointEnd, Who};
use tokio::sync::Notify;

use super::advertise::{Advertiser, NO_ADDRESS, ProbeDrop};
use super::bridge::Bridge;
use super::handler::{RelayHandler, return_pongs};
use crate::api::Host;
use crate::base::core::Core;
use crate::base::ledger::RowId;
use crate::config::PeerRelayOptions;
use crate::dataplane::derp::Entrance;
use crate::dataplane::stun::Stun;
use crate::dataplane::udp::{PortSpec, ShardSocket, UdpEnv, UdpPort, UdpService};
use crate::{
    Bridging, DiscoKey, Endpoint, EndpointRecord, EndpointSession, EndpointSide, Error, ErrorKind, Event,
    Machine, NodeKey, Stats, Traffic,
};

pub(crate) const NAME: &str = "the peer relay";
const LABEL: &str = "peer_relay";

pub(crate) struct PeerRelay {
    pub port: UdpPort<PeerDrop>,
    pub advertiser: Advertiser,
    pub history: History,
    pub bridge: Bridge,
    core: Arc<Core>,
    binder: Binder,
    stun: Arc<Stun>,
    last_bind: AtomicU64,
    pub(super) probe_drops: Tally<ProbeDrop>,
    /// Wakes the expiry, which may be sleeping past a new endpoint's deadline.
    allocated: Notify,
}

impl PeerRelay {
    /// May wait for DNS.
    pub fn bind(
        options: Option<&PeerRelayOptions>,
        bridging: Bridging,
        host: Option<&Host>,
        stun: Arc<Stun>,
        env: &UdpEnv,
    ) -> Result<Arc<Self>, Error> {
        let spec = PortSpec { name: NAME, label: LABEL, forwards: true, may_fragment: false };
        let port = UdpPort::bind(spec, options.map(|options| options.listen), env)?;
        let advertiser = match options.zip(port.address) {
            Some((options, bound)) => {
                env.core.table.endpoints.serve_on(bound);
                Advertiser::new(options, host, bound, port.clone_socket())
            }
            None => Advertiser::default(),
        };
        Ok(Arc::new(Self {
            port,
            advertiser,
            history: History::default(),
            bridge: Bridge::new(bridging, env.budget.udp_sessions, env.core.clone()),
            core: env.core.clone(),
            binder: Binder::generate(),
            stun,
            last_bind: AtomicU64::new(0),
            probe_drops: Tally::default(),
            allocated: Notify::new(),
        }))
    }

    /// Makes an endpoint for a pair, or returns the one that it has, which keeps its first owner.
    pub fn allocate(&self, keys: [DiscoKey; 2], owner: Option<Arc<Account>>) -> Result<Endpoint, Error> {
        if self.port.address.is_none() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the peer relay is off; give peer-relay an address",
            ));
        }
        if self.core.is_draining() {
            return Err(Error::new(
                ErrorKind::Unavailable,
                "the relay is draining; `relayd drain --undo` ends that",
            ));
        }
        let addresses = self.advertised();
        if addresses.is_empty() {
            return Err(Error::new(ErrorKind::Unavailable, NO_ADDRESS));
        }
        let server = self.binder.key();
        let Allocation { endpoint, is_new } = self
            .core
            .table
            .endpoints
            .allocate(server, keys, owner, self.core.clock.now())
            .map_err(refusal)?;
        self.core.ledger.flow_changes.note(RowId::Endpoint(endpoint.vni));
        if is_new {
            let requester = endpoint.owner.as_ref().map(|owner| tracing::field::display(owner.key));
            let machine =
                endpoint.owner.as_ref().and_then(|owner| owner.machine()).map(tracing::field::display);
            tracing::info!(vni = endpoint.vni, requester, machine, "endpoint allocated");
            self.core.announce(Event::EndpointAllocated { vni: endpoint.vni });
            self.note_new_endpoints();
        }
        Ok(Endpoint {
            server_disco: endpoint.server.disco_key(),
            client_disco: endpoint.keys,
            lamport_id: endpoint.lamport_id,
            addresses,
            vni: endpoint.vni,
            bind_lifetime: BIND_LIFETIME,
            steady_state_lifetime: STEADY_STATE_LIFETIME,
        })
    }

    pub fn advertised(&self) -> Vec<SocketAddr> {
        self.advertiser.advertised.read().clone()
    }

    /// When a client last bound an endpoint that one had asked for.
    pub fn last_bind(&self) -> Moment {
        Moment::from_micros(self.last_bind.load(Relaxed))
    }

    pub fn note_new_endpoints(&self) {
        self.allocated.notify_one();
    }

    /// Waits for DNS.
    pub fn advertise(&self, options: &PeerRelayOptions, host: Option<&Host>) {
        if let Some(bound) = self.port.address {
            self.advertiser.replace(options, host, bound);
        }
    }

    pub fn end_endpoint(&self, vni: u32, why: EndpointEnd) {
        if let Some(endpoint) = self.core.table.endpoints.end(vni) {
            self.report_end(&endpoint, why);
        }
    }

    pub fn endpoints(&self, now: Moment) -> Vec<EndpointSession> {
        self.core.table.endpoints.all().iter().map(|endpoint| describe(endpoint, now)).collect()
    }

    /// With no endpoint, it sets no timer.
    async fn expire_endpoints(&self) {
        let endpoints = &self.core.table.endpoints;
        loop {
            let now = self.core.clock.now();
            while let Some((endpoint, why)) = endpoints.expire_one(now) {
                self.report_end(&endpoint, why);
            }
            let wait = endpoints.next_check().map(|at| at.since(now));
            tokio::select! {
                () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
                () = self.allocated.notified() => {}
            }
        }
    }

    fn report_end(&self, endpoint: &relayd_sessions::Endpoint, why: EndpointEnd) {
        let now = self.core.clock.now();
        self.core.ledger.flow_changes.note(RowId::Endpoint(endpoint.vni));
        let requester = endpoint.owner.as_ref().and_then(|owner| owner.machine());
        self.history.note_end(describe(endpoint, now), requester, why.label(), now);
        self.core.announce(Event::EndpointEnded { vni: endpoint.vni, reason: why.label() });
    }
}

impl UdpService for PeerRelay {
    fn serve(self: Arc<Self>, shard: usize) -> io::Result<()> {
        if let Some((socket, receiver)) = ShardSocket::take(&self.port, shard)? {
            spawn_vital(move || async move {
                let handler = RelayHandler {
                    forwarder: Forwarder::new(&self.core.table.endpoints, &self.binder),
                    bridge: &self.bridge,
                    entrance: Entrance::new(self.port.env.derp.clone(), shard),
                    limiter: &self.port.env.metering.limiter,
                    endpoints: &self.core.table.endpoints,
                    last_bind: &self.last_bind,
                    stun: &self.stun.server,
                    probes: &self.advertiser.probes,
                    probe_drops: &self.probe_drops,
                };
                let pongs = self.port.env.derp.returning_pongs.lock().take();
                tokio::join!(
                    socket.serve(&self.port, receiver, handler),
                    return_pongs(
                        pongs,
                        &self.core.table.endpoints,
                        &socket.socket,
                        &self.port.counters[shard]
                    )
                );
            });
        }
        Ok(())
    }

    fn maintain(self: Arc<Self>) -> BoxFuture<'static, ()> {
        Box::pin(async move {
            tokio::join!(self.expire_endpoints(), self.advertiser.keep_current());
        })
    }

    fn add_stats(&self, stats: &mut Stats) {
        stats.peer_relay_endpoints = self.core.table.endpoints.count() as u64;
        stats.peer_relay_forwarded = self.port.total(|counters| &counters.forwarded);
        self.bridge.add_stats(stats);
        self.port.add_drops(stats);
        stats.add_drops(LABEL, &self.probe_drops);
    }

    /// Ends the endpoints that the key owns or is known to be a side of.
    fn disconnect(&self, key: &NodeKey) -> bool {
        let ended = self.core.table.endpoints.end_involving(key);
        for endpoint in ended.iter() {
            self.report_end(endpoint, EndpointEnd::Disconnected);
        }
        !ended.is_empty()
    }
}

fn refusal(error: AllocateError) -> Error {
    let kind = match error {
        AllocateError::UnusableKeys => ErrorKind::Invalid,
        AllocateError::Full(_) | AllocateError::OwnerFull => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}

fn describe(endpoint: &relayd_sessions::Endpoint, now: Moment) -> EndpointSession {
    let paths = endpoint.snapshot().paths;
    let side = |side: usize| EndpointSide {
        disco_key: endpoint.keys[side],
        machine: endpoint.account(side).and_then(|account| account.machine()),
        node_key: endpoint.account(side).map(|account| account.key),
        address: paths[side].map(|path| path.remote),
        idle: paths[side].map(|_| now.since(endpoint.last_seen(side))),
        received: Traffic::of(endpoint.received(side)),
    };
    EndpointSession {
        vni: endpoint.vni,
        tenant: endpoint.owner.as_ref().and_then(|owner| owner.tenant().as_deref().map(str::to_owned)),
        requester: endpoint.owner.as_ref().map(|owner| owner.key),
        age: now.since(endpoint.since),
        sides: [side(0), side(1)],
    }
}

// Why recent endpoints ended, and why recent requests got none.

#[derive(Default)]
pub(crate) struct History {
    records: Mutex<VecDeque<(Moment, EndpointRecord)>>,
    denials_logged: Mutex<Bucket>,
}

impl History {
    pub fn note_end(
        &self,
        endpoint: EndpointSession,
        machine: Option<Machine>,
        reason: &'static str,
        now: Moment,
    ) {
        let (tenant, requester) = (endpoint.tenant.clone(), endpoint.requester);
        let [a, b] = &endpoint.sides;
        tracing::info!(
            vni = endpoint.vni,
            reason,
            stage = endpoint.stage(),
            machines = ?[a, b].map(|side| side.machine.as_ref().map_or("", Machine::name)),
            bound = ?[a.address, b.address],
            bytes_from = ?[a.received.bytes, b.received.bytes],
            "endpoint ended"
        );
        self.push(
            EndpointRecord {
                age: Duration::ZERO,
                tenant,
                requester,
                machine,
                reason,
                endpoint: Some(endpoint),
            },
            now,
        );
    }

    /// Clients ask again and again, so a repeat takes the place of the last and is not logged.
    pub fn note_denial(&self, who: Who, reason: &'static str, fix: &str, now: Moment) {
        let Who { key: requester, tenant, machine, .. } = who;
        let tenant = tenant.as_deref().map(str::to_owned);
        let is_same =
            |(_, old): &(Moment, EndpointRecord)| old.requester == requester && old.reason == reason;
        let mut records = self.records.lock();
        let earlier = records.iter().position(is_same).and_then(|place| records.remove(place));
        drop(records);
        if earlier.is_none() && self.denials_logged.lock().take(REFUSAL_LINES, now) {
            let requester = requester.map(tracing::field::display);
            let machine = machine.as_ref().map(tracing::field::display);
            tracing::warn!(tenant, requester, machine, reason, "endpoint denied. {fix}");
        }
        self.push(
            EndpointRecord { age: Duration::ZERO, tenant, requester, machine, reason, endpoint: None },
            now,
        );
    }

    fn push(&self, record: EndpointRecord, now: Moment) {
        let mut records = self.records.lock();
        records.truncate(ENDPOINT_HISTORY - 1);
        records.push_front((now, record));
    }

    /// The newest first.
    pub fn records(&self, now: Moment) -> Vec<EndpointRecord> {
        self.records
            .lock()
            .iter()
            .map(|(at, record)| EndpointRecord { age: now.since(*at), ..record.clone() })
            .collect()
    }
}
