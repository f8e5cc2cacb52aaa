//! The handle: follows the flows and the host's network, and keeps the leases fresh.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;

use parking_lot::Mutex;
use relayd_common::limits::kernel::{NETWORK_CHECK, POLL, POLL_LIMITED, ROUTE_CHECKS};
use relayd_common::{Moment, Reason, Volume};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{FlowEvent, FlowKind, FlowListener, Match};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::attach::Attachments;
use crate::capabilities::{is_linux, may_load};
use crate::error::Error;
use crate::mirror::Mirror;
use crate::netlink::{Monitor, Netlink};
use crate::program::Program;

/// A port that clients send to, and the kind of data that it forwards.
#[derive(Clone, Copy, Debug, Hash, PartialEq)]
pub struct Port {
    pub address: SocketAddr,
    pub matches: Match,
}

pub struct Status {
    pub interfaces: Vec<String>,
    /// Why some interface is left out.
    pub problem: Option<String>,
}

pub struct Forwarding {
    /// Shards take this lock whenever a flow changes, so it is held only briefly.
    mirror: Mutex<Mirror>,
    attachments: Mutex<Attachments>,
    problem: Mutex<Option<String>>,
    poll_due: Notify,
    now: Box<dyn Fn() -> Moment + Send + Sync>,
}

impl Forwarding {
    /// Loads the program, with room for `flows`. `ports` must be bound already.
    pub fn load(
        ports: &[Port],
        flows: usize,
        now: impl Fn() -> Moment + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if !may_load() {
            return Err(Error::Unprivileged);
        }
        if !is_linux(5, 11) {
            return Err(Error::OldKernel);
        }
        let (program, maps) = Program::load(flows.max(ports.len())).map_err(Error::Refused)?;
        let mut hasher = DefaultHasher::new();
        ports.first().map(|port| port.address).hash(&mut hasher);
        let forwarding = Self {
            mirror: Mutex::new(Mirror::new(maps, Netlink::new().map_err(Error::Interfaces)?)),
            attachments: Mutex::new(Attachments::new(program, hasher.finish() as u32)),
            problem: Mutex::default(),
            poll_due: Notify::new(),
            now: Box::new(now),
        };
        ports.iter().for_each(|port| forwarding.add_port(port));
        Ok(forwarding)
    }

    pub fn add_port(&self, Port { address, matches }: &Port) {
        let bound = Some(address.ip().to_canonical()).filter(|ip| !ip.is_unspecified());
        self.mirror.lock().hold_port(address.port(), bound, *matches);
    }

    pub fn remove_port(&self, port: u16) {
        self.mirror.lock().release_port(port);
    }

    /// Attaches to the interfaces that the host has now.
    pub fn attach(&self) -> Result<(), Error> {
        let listed = Netlink::new().and_then(|netlink| netlink.interfaces()).map_err(Error::Interfaces);
        let outcome = listed.and_then(|interfaces| {
            self.mirror.lock().interfaces.clone_from(&interfaces);
            self.attachments.lock().set(&interfaces)
        });
        *self.problem.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    /// Ends all forwarding, and charges for the last of it.
    pub fn detach(&self, limiter: &Limiter) {
        let _ = self.attachments.lock().set(&BTreeMap::new());
        self.mirror.lock().poll(limiter.if_on(), (self.now)());
    }

    pub fn status(&self) -> Status {
        Status { interfaces: self.attachments.lock().names(), problem: self.problem.lock().clone() }
    }

    /// Brings every count up to date, and then gives `add` the total of each kind. Returns the flows in the kernel.
    pub fn count(&self, mut add: impl FnMut(FlowKind, &Volume)) -> usize {
        let mut mirror = self.mirror.lock();
        mirror.count((self.now)());
        FlowKind::ALL.iter().for_each(|&kind| add(kind, &mirror.forwarded[kind.index()]));
        mirror.routed()
    }

    /// Call it when rates or quotas have been replaced.
    pub fn poll_soon(&self) {
        self.poll_due.notify_one();
    }

    /// Runs for ever. With no flow it sets no timer.
    pub async fn maintain(&self, limiter: &Limiter) {
        tokio::join!(self.keep_polling(limiter), self.follow_network());
    }

    async fn keep_polling(&self, limiter: &Limiter) {
        let mut next_check = Moment::START;
        let mut cursor = 0;
        loop {
            let now = (self.now)();
            let is_empty = {
                let mut mirror = self.mirror.lock();
                mirror.poll(limiter.if_on(), now);
                if now >= next_check {
                    next_check = now + POLL;
                    cursor = check_active_routes(&mut mirror, cursor, now);
                }
                mirror.is_empty()
            };
            tokio::select! {
                () = sleep(if limiter.if_on().is_some() { POLL_LIMITED } else { POLL }), if !is_empty => {}
                () = self.poll_due.notified() => {}
            }
        }
    }

    async fn follow_network(&self) {
        let monitor = loop {
            match Monitor::new() {
                Ok(monitor) => break monitor,
                Err(_) => sleep(POLL).await,
            }
        };
        loop {
            // The status shows a failure.
            let _ = self.attach();
            let places = self.mirror.lock().places();
            for first in (0..places).step_by(ROUTE_CHECKS) {
                (first..first + ROUTE_CHECKS).for_each(|place| self.mirror.lock().find_routes(place));
                tokio::task::yield_now().await;
            }
            sleep(NETWORK_CHECK).await;
            if monitor.changed().await.is_err() {
                return;
            }
        }
    }
}

/// The kernel announces no change of a path's MTU, so busy flows are looked up in turn. Returns where to go on.
fn check_active_routes(mirror: &mut Mirror, cursor: usize, now: Moment) -> usize {
    let in_turn = (cursor..mirror.places()).chain(0..cursor);
    let active: Vec<_> = in_turn.filter(|&place| mirror.is_active(place, now)).take(ROUTE_CHECKS).collect();
    active.iter().for_each(|&place| mirror.find_routes(place));
    active.last().map_or(0, |last| last + 1)
}

impl FlowListener for Forwarding {
    /// It acts at once: a flow that moved into the kernel later would overtake its own packets in the shard.
    fn on_flow(&self, event: FlowEvent<'_>) {
        let now = (self.now)();
        let mut mirror = self.mirror.lock();
        let was_empty = mirror.is_empty();
        match event {
            FlowEvent::Opened(flow) => mirror.open(flow, now),
            FlowEvent::Changed { before, after } => mirror.change(before, after, now),
            FlowEvent::Closed(flow) => drop(mirror.close(flow, now)),
        }
        if was_empty && !mirror.is_empty() {
            self.poll_soon();
        }
    }
}
