//! Plain WireGuard: forwarded ports and the hub, on the shards' batched UDP path.

mod forward;
mod hub;
mod report;
mod settings;
mod target;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::wireguard::FORWARDS;
use relayd_common::{Budget, Moment, Reason, Tally, Volume};
use relayd_runtime::udp::{IoDrop, Overflows, SocketOptions, bind_group};
use relayd_sessions::Table;
use relayd_sessions::metering::{Limiter, Payer, Refusal};
use socket2::Socket;

use self::forward::Forward;
use self::hub::HubService;
pub use self::report::{ForwardedPort, HubMember};
pub(crate) use self::settings::WireGuardSettings;
use self::target::Target;
use crate::builder::Settings;
use crate::context::Context;
use crate::error::invalid;
use crate::start::bind_error;
use crate::{Error, NodeKey, Stats, udp};

pub(crate) struct WireGuard {
    forwards: Vec<Arc<Forward>>,
    hub: Option<Arc<HubService>>,
    /// Clients that all forwarded ports may have together.
    forward_clients: usize,
}

/// One shard's sockets, in the order of the forwards and then the hub.
pub(crate) type ShardSockets = Vec<Socket>;

impl WireGuard {
    /// Binds every port.
    pub fn bind(
        settings: &Settings,
        shards: usize,
        budget: Budget,
        table: &Table,
    ) -> Result<(Self, Vec<ShardSockets>), Error> {
        let buffer_bytes = udp::socket_bytes(settings, budget);
        let WireGuardSettings { forwards, hub, members } = &settings.wireguard;
        let mut sockets: Vec<ShardSockets> = (0..shards).map(|_| Vec::new()).collect();
        let mut bind = |service, address| {
            let group = bind_group(address, shards, SocketOptions { buffer_bytes, trains: true });
            let (bound, group) = group.map_err(|error| bind_error(service, address, error))?;
            sockets.iter_mut().zip(group).for_each(|(shard, socket)| shard.push(socket));
            Ok::<_, Error>(bound)
        };
        let forwards = forwards
            .iter()
            .map(|forward| Forward::new(forward, bind(FORWARD, forward.listen)?, shards, buffer_bytes));
        let forwards = forwards.collect::<Result<_, _>>()?;
        let hub = hub
            .map(|address| HubService::new(members, bind(HUB, address)?, shards, budget.udp_sessions, table))
            .transpose()?;
        Ok((Self { forwards, hub, forward_clients: 0 }, sockets))
    }

    /// Sets descriptors aside for the clients of forwarded ports, at most half, and returns how many.
    pub fn take_descriptors(&mut self, budget: Budget) -> usize {
        if !self.forwards.is_empty() {
            self.forward_clients = (budget.descriptors / 2).min(budget.udp_sessions);
        }
        self.forward_clients
    }

    pub fn hub_address(&self) -> Option<SocketAddr> {
        self.hub.as_ref().map(|hub| hub.address)
    }

    /// Starts following the targets' names. Call it on the front door's runtime.
    pub fn spawn(&self, context: &Context) {
        for forward in self.forwards.iter().cloned() {
            let clock = context.clock;
            tokio::spawn(relayd_runtime::vital(async move { forward.target.follow(clock).await }));
        }
    }

    /// Ends the hub sessions of the member with this key, and says whether it had any.
    pub fn disconnect(&self, key: &NodeKey) -> bool {
        let Some(hub) = &self.hub else { return false };
        hub.members
            .iter()
            .position(|(_, account)| account.key == *key)
            .is_some_and(|member| hub.logic.disconnect(member))
    }
}

const FORWARD: &str = "a forwarded port";
const HUB: &str = "the WireGuard hub";

/// The UDP ports that it wants, by the name of their service.
pub(crate) fn ports(settings: &Settings) -> impl Iterator<Item = (&'static str, Option<SocketAddr>)> {
    let forwards = settings.wireguard.forwards.iter().map(|forward| (FORWARD, Some(forward.listen)));
    [(HUB, settings.wireguard.hub)].into_iter().chain(forwards)
}

pub(crate) fn check(settings: &Settings) -> Result<(), Error> {
    let WireGuardSettings { forwards, hub, members } = &settings.wireguard;
    if forwards.len() > FORWARDS {
        return Err(invalid(format!("too many forwarded ports: configure at most {FORWARDS}")));
    }
    if hub.is_some() == members.is_empty() {
        return Err(invalid(
            "a WireGuard hub needs both an address (wireguard-hub) and members (wireguard-peer)",
        ));
    }
    forwards.iter().try_for_each(|forward| Target::new(&forward.target).map(drop))?;
    hub::parse_members(members).map(drop)
}

/// Starts the loops on this thread. They end when its runtime is dropped.
pub(crate) fn serve_shard(context: &Arc<Context>, shard: usize, sockets: ShardSockets) -> io::Result<()> {
    let mut sockets = sockets.into_iter();
    for (forward, socket) in context.wireguard.forwards.iter().zip(&mut sockets) {
        forward::serve(context, forward, shard, socket)?;
    }
    context
        .wireguard
        .hub
        .iter()
        .zip(sockets)
        .try_for_each(|(hub, socket)| hub::serve(context, hub, shard, socket))
}

relayd_common::reasons! {
    enum Metered {
        OverRate = "over_rate",
        OverQuota = "over_quota",
    }
}

/// One service's counts on one shard.
struct Counters<R> {
    forwarded: Volume,
    drops: Tally<R>,
    metered: Tally<Metered>,
    io_drops: Tally<IoDrop>,
    overflows: Overflows,
}

impl<R: Reason> Default for Counters<R> {
    fn default() -> Self {
        let (forwarded, drops, metered, io_drops, overflows) = Default::default();
        Self { forwarded, drops, metered, io_drops, overflows }
    }
}

impl<R: Reason> Counters<R> {
    /// Charges a run to its payer if a limit is set, and says whether it may pass.
    #[inline]
    fn charge(
        &self,
        limiter: Option<&Limiter>,
        payer: &Arc<impl Payer>,
        run: &[u8],
        segment: usize,
        now: Moment,
    ) -> bool {
        let Some(Err(refusal)) =
            limiter.map(|limiter| limiter.police(payer, run.len() as u64, now, || false))
        else {
            return true;
        };
        let reason = if refusal == Refusal::OverQuota { Metered::OverQuota } else { Metered::OverRate };
        self.metered.add(reason, datagrams(run, segment));
        false
    }

    fn add_drops(&self, service: &'static str, stats: &mut Stats) {
        stats.add_drops(service, &self.drops);
        stats.add_drops(service, &self.metered);
        stats.add_drops(service, &self.io_drops);
        stats.add_drop(service, "receive_buffer_full", self.overflows.total());
    }
}

#[inline]
fn datagrams(run: &[u8], segment: usize) -> u64 {
    run.len().div_ceil(segment).max(1) as u64
}
