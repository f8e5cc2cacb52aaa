//! The two handles: [`Forwarding`], which any thread may use, and the [`Keeper`], which makes every system call.

use std::sync::Arc;
use std::time::Duration;

use aya::maps::{MapData, RingBuf};
use parking_lot::Mutex;
use relayd_common::offload::{Gso, LiveOffloads};
use relayd_common::{Moment, Reason, Volume};
use relayd_sessions::metering::Limiter;
use relayd_sessions::{FlowEvent, FlowKind, FlowListener};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, sleep_until};

use crate::error::Error;
use crate::interfaces::Interfaces;
use crate::maps::Maps;
use crate::mirror::{Edit, Mirror, POLL_LIMITED};
use crate::program::{self, Loaded, is_linux, may_load};

/// How often the counts of the flows that carry something are read.
const POLL: Duration = Duration::from_secs(1);
/// The least time between two looks at the host's interfaces.
const NETWORK_CHECK: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Status {
    pub interfaces: Vec<String>,
    /// Why some interface is left out.
    pub problem: Option<String>,
}

pub struct Forwarding {
    mirror: Mutex<Mirror>,
    status: Mutex<Status>,
    edited: Notify,
    poll_due: Notify,
    now: Box<dyn Fn() -> Moment + Send + Sync>,
}

/// Dropping it detaches the programs.
pub struct Keeper {
    pub forwarding: Arc<Forwarding>,
    interfaces: Interfaces,
    maps: Maps,
    busy: AsyncFd<RingBuf<MapData>>,
}

impl Keeper {
    /// Loads the programs, with room for `flows`. `relay` tells this relay from others on the host, and is the same
    /// after a restart. Call it on the runtime that will run it.
    pub fn load(
        relay: u32,
        flows: usize,
        now: impl Fn() -> Moment + Send + Sync + 'static,
    ) -> Result<Self, Error> {
        if !may_load() {
            return Err(Error::Unprivileged);
        }
        if !is_linux(5, 11) {
            return Err(Error::OldKernel);
        }
        let Loaded { programs, maps, slots, busy } = program::load(flows.max(1))?;
        let forwarding = Arc::new(Forwarding {
            mirror: Mutex::new(Mirror::new(slots)),
            status: Mutex::default(),
            edited: Notify::new(),
            poll_due: Notify::new(),
            now: Box::new(now),
        });
        // SAFETY: the map owns its descriptor, which stays the same and open until it is dropped.
        let busy = unsafe { AsyncFd::register_with_interest(busy, Interest::READABLE) }
            .map_err(std::io::Error::from)?;
        let interfaces = Interfaces::new(programs, relay).map_err(Error::Interfaces)?;
        Ok(Self { forwarding, interfaces, maps, busy })
    }

    /// Attaches to the interfaces that the host has now.
    pub fn attach(&mut self) -> Result<(), Error> {
        attach(&mut self.interfaces, &self.forwarding)
    }

    /// Runs for ever. While no flow carries anything it sets no timer.
    pub async fn run(self, limiter: &Limiter, offloads: &LiveOffloads) {
        let Self { forwarding, mut interfaces, mut maps, mut busy } = self;
        let follow_interfaces = async {
            while interfaces.changed().await.is_ok() {
                // The status shows a failure.
                let _ = attach(&mut interfaces, &forwarding);
                sleep(NETWORK_CHECK).await;
            }
        };
        let follow_flows = async {
            let mut last_poll = Instant::now();
            loop {
                let edits = forwarding.mirror.lock().take_edits();
                for edit in edits {
                    match edit {
                        Edit::Install(slot, keys) => maps.install(slot, keys),
                        Edit::Remove(slot) => maps.remove(slot),
                    }
                }
                let is_idle = forwarding.mirror.lock().is_idle();
                let next_poll = last_poll + if limiter.if_on().is_some() { POLL_LIMITED } else { POLL };
                tokio::select! {
                    biased;
                    () = sleep_until(next_poll), if !is_idle => {}
                    () = forwarding.poll_due.notified() => {}
                    () = forwarding.edited.notified() => continue,
                    Ok(mut ready) = busy.readable_mut() => {
                        // A poll goes through every watched slot, so those that turn busy together share one.
                        sleep_until(last_poll + POLL_LIMITED / 4).await;
                        let (now, mut mirror) = ((forwarding.now)(), forwarding.mirror.lock());
                        while let Some(notice) = ready.get_inner_mut().next() {
                            let slot = notice.first_chunk().map_or(0, |slot| u32::from_ne_bytes(*slot));
                            mirror.watch(slot as usize, now);
                        }
                        ready.clear_ready();
                    }
                }
                last_poll = Instant::now();
                // Where GRO mangles trains, one that it has joined goes to a socket that takes it apart.
                let allowed = offloads.get();
                let trains = if allowed.gro { allowed.gso } else { Gso::Off };
                let now = (forwarding.now)();
                forwarding.mirror.lock().poll(limiter.if_on(), trains, now);
            }
        };
        tokio::join!(follow_interfaces, follow_flows);
    }
}

fn attach(interfaces: &mut Interfaces, forwarding: &Forwarding) -> Result<(), Error> {
    let outcome = interfaces.attach();
    let problem = outcome.as_ref().err().map(ToString::to_string);
    *forwarding.status.lock() = Status { interfaces: interfaces.names(), problem };
    outcome
}

impl Forwarding {
    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }

    /// Brings every count up to date, and then gives `add` the total of each kind. Returns the flows in the kernel.
    pub fn count(&self, mut add: impl FnMut(FlowKind, &Volume)) -> usize {
        let mut mirror = self.mirror.lock();
        mirror.count((self.now)());
        for &kind in FlowKind::ALL {
            add(kind, &mirror.forwarded[kind.index()]);
        }
        mirror.busy_flows()
    }

    /// Call it when rates or quotas have been replaced.
    pub fn poll_soon(&self) {
        self.poll_due.notify_one();
    }

    /// Ends all forwarding, and charges for the last of it.
    pub fn stop(&self, limiter: &Limiter) {
        self.mirror.lock().stop(limiter.if_on(), (self.now)());
    }
}

impl FlowListener for Forwarding {
    fn on_flow(&self, event: FlowEvent<'_>) {
        let now = (self.now)();
        let mut mirror = self.mirror.lock();
        match event {
            FlowEvent::Opened(flow) => mirror.open(flow, now),
            FlowEvent::Changed { before, after } => mirror.change(before, after, now),
            FlowEvent::Closed(flow) => mirror.close(flow, now),
        }
        drop(mirror);
        self.edited.notify_one();
    }
}
