//! Starts a relay whole or not at all, and stops it.

mod listeners;
mod placement;
mod plan;
mod ports;
mod threads;

use std::io;
use std::net::TcpListener;
use std::sync::{Arc, OnceLock};

use relayd_common::limits::shard::{DRAIN, EVENT_BACKLOG, MAX_FRONT_DOOR_THREADS};
use relayd_runtime::{Clock, Driver, host, vital};
use relayd_wire::status::Condition;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::listeners::bind_error;
pub(crate) use self::plan::Plan;
use self::threads::Ready;
pub(crate) use self::threads::Running;
use crate::builder::Settings;
use crate::context::Context;
use crate::derp::{self, Derp, Mailbox};
use crate::history::History;
use crate::ktls::Offload;
use crate::metering::{self, Metering};
use crate::udp::{self, ShardSockets, Udp};
use crate::wireguard::{self, WireGuard};
use crate::{Addresses, Error, ErrorKind, Io, Relay, admin, admission, front_door};

pub(crate) fn start(mut settings: Settings) -> Result<Relay, Error> {
    let Plan { cpus, pins, memory, budget, proxies, site, mesh, policy, admission, mut identity, tailnets } =
        Plan::new(&settings)?;
    let (shards, (driver, io)) = (pins.len(), choose_driver(settings.io)?);
    let open_files = host::raise_file_limit().ok();

    let listeners = listeners::listen_all(&mut settings)?;
    let mut sockets = udp::bind(&settings, shards, budget)?;
    let (table, buffer_bytes) =
        (Arc::<relayd_sessions::Table>::default(), settings.udp_buffer.unwrap_or(budget.udp_socket_bytes));
    let (wireguard, wireguard_sockets) = WireGuard::bind(&settings, shards, buffer_bytes, &table)?;
    let [derp, admin, http] = listeners.each_ref().map(|listener| listener.as_ref()?.local_addr().ok());
    let (stun, peer_relay) = (sockets.stun_address(), sockets.peer_relay_address());
    let addresses = Addresses { derp, admin, http, stun, peer_relay, wireguard_hub: wireguard.hub_address() };

    let mut conditions = Vec::from_iter(sockets.buffers.take());
    if let [Some(derp), ..] = &listeners {
        conditions.push(listeners::tune_for_derp(derp, settings.tcp_congestion.as_deref())?);
        settings.timeouts.apply(derp)?;
    }
    let (ktls, tls) =
        identity.tls.as_mut().map(|tls| Offload::prepare(settings.ktls, tls)).transpose()?.unzip();
    conditions.extend([io].into_iter().chain(tls));

    let ((derp, mailboxes), clock) = (Derp::new(shards, budget.queue_bytes), Clock::start());
    let context = Arc::new(Context {
        metering: Metering::new(policy, clock),
        udp: Udp::new(&settings, &addresses, shards)?,
        ktls: ktls.flatten(),
        allocator: crate::allocator::Allocator::new(&settings),
        history: History::default(),
        events: broadcast::Sender::new(EVENT_BACKLOG),
        stopping: CancellationToken::new(),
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
        budget,
        clock,
        table,
        wireguard,
        derp,
    });

    let mut running = Running::new(context.stopping.clone());
    for (index, (mailbox, sockets)) in
        mailboxes.into_iter().zip(sockets.into_shards().into_iter().zip(wireguard_sockets)).enumerate()
    {
        let (context, cpu) = (context.clone(), pins[index]);
        running.spawn(format!("relayd-shard-{index}"), move |ready| {
            run_shard(context, index, cpu, mailbox, sockets, ready)
        })?;
    }
    let (shared, threads) = (context.clone(), cpus.min(MAX_FRONT_DOOR_THREADS));
    running.spawn("relayd".into(), move |ready| run_front_door(shared, listeners, threads, ready))?;

    let driver = if driver == Driver::Uring { "io_uring" } else { "epoll" };
    let (pinned, memory_mib) = (pins.iter().any(Option::is_some), memory.map(|bytes| bytes >> 20));
    tracing::info!(driver, shards, pinned, memory_mib, open_files, "relay started");
    if addresses.derp.is_some() {
        tracing::info!("{}", admission::describe(&context));
    }
    Ok(Relay { context, running })
}

fn choose_driver(io: Io) -> Result<(Driver, Condition), Error> {
    let chosen = |driver, summary, problem| Ok((driver, Condition::new("io_uring", summary, problem)));
    if io == Io::Epoll {
        return chosen(Driver::Epoll, "not used, because io is set to epoll", None);
    }
    let fix = "A seccomp profile such as Docker's, or the sysctl kernel.io_uring_disabled, may deny it";
    match Driver::probe_uring() {
        Ok(()) => chosen(Driver::Uring, "in use", None),
        Err(error) if io == Io::Auto => {
            tracing::info!("using epoll, because io_uring is not available: {error}");
            let problem =
                format!("{error}. {fix}. epoll is about as fast: set io to epoll to say that it will do.");
            chosen(Driver::Epoll, "not available, so epoll is in use", Some(problem))
        }
        Err(error) => Err(Error::new(
            ErrorKind::System,
            format!("io_uring is not available: {error}. {fix}. Allow it there, or set io to auto or epoll."),
        )),
    }
}

fn run_shard(
    context: Arc<Context>,
    index: usize,
    cpu: Option<usize>,
    mailbox: Mailbox,
    (sockets, wireguard_sockets): (ShardSockets, wireguard::ShardSockets),
    ready: &Ready,
) -> io::Result<()> {
    if let Some(Err(error)) = cpu.map(host::pin_to_cpu) {
        tracing::warn!("shard {index} is not pinned to a CPU: {error}");
    }
    context.driver.run(async {
        let _ = ready.send(
            udp::serve_shard(&context, index, sockets)
                .and_then(|()| wireguard::serve_shard(&context, index, wireguard_sockets)),
        );
        derp::serve_shard(context.clone(), index, mailbox).await;
    })
}

fn run_front_door(
    context: Arc<Context>,
    listeners: [Option<TcpListener>; 3],
    threads: usize,
    ready: &Ready,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).thread_name("relayd-door").enable_all().build()?;
    let bridges = TaskTracker::new();
    context.front_door.get_or_init(|| runtime.handle().clone());
    let served = runtime.block_on(async {
        let [derp, admin, http] =
            listeners.map(|listener| listener.map(tokio::net::TcpListener::from_std).transpose());
        let (derp, admin, http) = (derp?, admin?, http?);
        tokio::spawn(vital(crate::allocator::serve(context.clone())));
        if let Some(listener) = derp {
            front_door::spawn(context.clone(), listener, threads, bridges.clone());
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
        context.stopping.cancelled().await;
        // WebSocket clients get their last packets through this runtime.
        bridges.close();
        let _ = tokio::time::timeout(DRAIN, bridges.wait()).await;
        Ok(())
    });
    runtime.shutdown_timeout(DRAIN);
    context.metering.finish();
    context.tailnets.finish();
    served
}
