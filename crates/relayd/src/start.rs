//! Starts a relay whole or not at all, and stops it.

mod listeners;
mod placement;
mod plan;
mod ports;
mod threads;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock};

use relayd_common::limits::memory::STARTUP_DESCRIPTORS;
use relayd_common::limits::shard::{DRAIN, EVENT_BACKLOG, MAX_FRONT_DOOR_THREADS};
use relayd_common::{Budget, Resources, Share};
use relayd_runtime::{Clock, Driver, host, vital};
use relayd_wire::status::Condition;
use tokio::sync::broadcast;

pub(crate) use self::listeners::bind_error;
pub(crate) use self::plan::Plan;
pub(crate) use self::threads::Running;
use self::threads::{Ready, thread_error};
use crate::budget::Shares;
use crate::builder::Settings;
use crate::context::Context;
use crate::derp::{self, Derp, Mailbox};
use crate::history::History;
use crate::ktls::Offload;
use crate::metering::{self, Metering};
use crate::udp::{self, ShardSockets, Udp};
use crate::wireguard::{self, WireGuard};
use crate::{Addresses, Error, ErrorKind, Io, Relay, admin, admission, front_door, process};

pub(crate) fn start(mut settings: Settings) -> Result<Relay, Error> {
    let Plan { cpus, pins, resources, proxies, site, mesh, policy, admission, mut identity, tailnets } =
        Plan::new(&settings)?;
    let shards = pins.len();
    let _ = host::raise_file_limit();
    let (mut running, driver, io) = start_shards(settings.io, &pins)?;

    let budget = Budget::new(resources, shards);
    let listeners = listeners::listen_all(&mut settings)?;
    let mut sockets = udp::bind(&settings, shards, budget)?;
    let peers = Share::new(budget.peer_bytes);
    let table = Arc::new(relayd_sessions::Table::new(peers.clone(), budget.udp_sessions));
    let (mut wireguard, wireguard_sockets) = WireGuard::bind(&settings, shards, budget, &table)?;
    let open_files = host::file_limit().unwrap_or(usize::MAX);
    let in_use = process::open_files().unwrap_or(0.0) as usize + STARTUP_DESCRIPTORS;
    let mut budget =
        Budget::new(Resources { descriptors: open_files.saturating_sub(in_use), ..resources }, shards);
    let [derp, admin, http] = listeners.each_ref().map(|listener| listener.as_ref()?.local_addr().ok());
    let (stun, peer_relay) = (sockets.stun_address(), sockets.peer_relay_address());
    let addresses = Addresses { derp, admin, http, stun, peer_relay, wireguard_hub: wireguard.hub_address() };

    let mut conditions = Vec::from_iter(sockets.buffers.take());
    if let [Some(derp), ..] = &listeners {
        conditions.push(listeners::tune_for_derp(derp, settings.tcp_congestion.as_deref())?);
        conditions.extend(listeners::bound_tcp_buffers(derp, &mut budget));
        settings.timeouts.apply(derp)?;
    }
    listeners[1..].iter().flatten().for_each(listeners::keep_buffers_small);
    let shares = Shares::new(budget, peers, budget.descriptors - wireguard.take_descriptors(budget));
    let (ktls, tls) =
        identity.tls.as_mut().map(|tls| Offload::prepare(settings.ktls, tls)).transpose()?.unzip();
    conditions.extend([io].into_iter().chain(tls));

    let ((derp, mailboxes), clock) = (Derp::new(shards, budget.pool_bytes), Clock::start());
    let context = Arc::new(Context {
        metering: Metering::new(policy, clock),
        udp: Udp::new(&settings, &addresses, shards)?,
        ktls: ktls.flatten(),
        allocator: crate::allocator::Allocator::new(&settings),
        history: History::default(),
        events: broadcast::Sender::new(EVENT_BACKLOG),
        stopping: running.stopping.clone(),
        front_door: OnceLock::new(),
        settings,
        addresses,
        conditions,
        identity,
        tailnets,
        admission,
        mesh,
        site,
        proxies,
        driver,
        shards,
        shares,
        clock,
        table,
        wireguard,
        derp,
    });

    for (index, (mailbox, sockets)) in
        mailboxes.into_iter().zip(sockets.into_shards().into_iter().zip(wireguard_sockets)).enumerate()
    {
        let context = context.clone();
        running
            .employ_shard(move |ready| run_shard(context, index, mailbox, sockets, ready))
            .map_err(thread_error)?;
    }
    let (shared, threads) = (context.clone(), cpus.min(MAX_FRONT_DOOR_THREADS));
    running
        .spawn("relayd".into(), move |ready| run_front_door(shared, listeners, threads, ready))
        .map_err(thread_error)?;

    let driver = if driver == Driver::Uring { "io_uring" } else { "epoll" };
    let pinned = pins.iter().any(Option::is_some);
    let most_clients = context.shares.most_clients(context.identity.tls.is_some());
    tracing::info!(
        driver,
        shards,
        pinned,
        memory_mib = budget.memory >> 20,
        open_files,
        most_clients,
        "relay started"
    );
    if addresses.derp.is_some() {
        tracing::info!("{}", admission::describe(&context));
    }
    Ok(Relay { context, running })
}

/// Only making every shard's ring shows whether they fit the limit on locked memory.
fn start_shards(io: Io, pins: &[Option<usize>]) -> Result<(Running, Driver, Condition), Error> {
    let on_epoll = |summary, problem| {
        let running = Running::with_shards(Driver::Epoll, pins).map_err(thread_error)?;
        Ok((running, Driver::Epoll, Condition::new("io_uring", summary, problem)))
    };
    if io == Io::Epoll {
        return on_epoll("not used, because io is set to epoll", None);
    }
    let error = match Driver::probe_uring().and_then(|()| Running::with_shards(Driver::Uring, pins)) {
        Ok(running) => return Ok((running, Driver::Uring, Condition::new("io_uring", "in use", None))),
        Err(error) => error,
    };
    let fix = match error.kind() {
        io::ErrorKind::OutOfMemory => {
            "Its rings do not fit the limit on locked memory (LimitMEMLOCK, or ulimit -l)"
        }
        _ => "A seccomp profile such as Docker's, or the sysctl kernel.io_uring_disabled, may deny it",
    };
    if io == Io::Uring {
        let problem =
            format!("io_uring is not available: {error}. {fix}. Allow it there, or set io to auto or epoll.");
        return Err(Error::new(ErrorKind::System, problem));
    }
    tracing::info!("using epoll, because io_uring is not available: {error}");
    let problem = format!("{error}. {fix}. epoll is about as fast: set io to epoll to say that it will do.");
    on_epoll("not available, so epoll is in use", Some(problem))
}

async fn run_shard(
    context: Arc<Context>,
    index: usize,
    mailbox: Mailbox,
    (sockets, wireguard_sockets): (ShardSockets, wireguard::ShardSockets),
    ready: Ready,
) {
    let _ = ready.send(
        udp::serve_shard(&context, index, sockets)
            .and_then(|()| wireguard::serve_shard(&context, index, wireguard_sockets)),
    );
    derp::serve_shard(context, index, mailbox).await;
}

fn run_front_door(
    context: Arc<Context>,
    listeners: [Option<TcpListener>; 3],
    threads: usize,
    ready: &Ready,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).thread_name("relayd-door").enable_all().build()?;
    context.front_door.get_or_init(|| runtime.handle().clone());
    let served = runtime.block_on(async {
        let [derp, admin, http] =
            listeners.map(|listener| listener.map(tokio::net::TcpListener::from_std).transpose());
        let (derp, admin, http) = (derp?, admin?, http?);
        tokio::spawn(vital(crate::allocator::serve(context.clone())));
        if let Some(listener) = derp {
            front_door::spawn(context.clone(), listener, threads);
        }
        if let Some(listener) = admin {
            tokio::spawn(vital(admin::serve(context.clone(), listener)));
        }
        if let Some(listener) = http {
            tokio::spawn(vital(crate::plain_http::serve(context.clone(), listener)));
        }
        tokio::spawn(vital(crate::identity::maintain(context.clone())));
        tokio::spawn(vital(udp::maintain(context.clone())));
        tokio::spawn(vital(udp::discover(context.clone())));
        tokio::spawn(vital(admission::keep_checking(context.clone())));
        context.tailnets.spawn(&context);
        context.wireguard.spawn(&context);
        crate::site::keep_fresh(&context);
        metering::spawn(&context);
        tokio::spawn(vital(crate::mesh::maintain(context.clone())));
        let _ = ready.send(Ok(()));
        context.stopping.run_until_cancelled(context.shares.keep_trimming()).await;
        Ok(())
    });
    runtime.shutdown_timeout(DRAIN);
    context.metering.finish();
    context.tailnets.finish();
    served
}
