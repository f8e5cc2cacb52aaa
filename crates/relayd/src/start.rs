//! Starts a relay whole or not at all, and stops it.

mod listeners;
mod placement;
mod threads;

use std::io;
use std::net::TcpListener;
use std::num::NonZero;
use std::sync::Arc;
use std::thread;

use relayd_common::limits::memory::Budget;
use relayd_common::limits::shard::{DRAIN, EVENT_BACKLOG, MAX_FRONT_DOOR_THREADS};
use relayd_runtime::{Clock, Driver, host};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use self::listeners::bind_error;
use self::listeners::{listen, listen_for_derp};
use self::threads::Ready;
pub(crate) use self::threads::Running;
use crate::builder::Settings;
use crate::context::Context;
use crate::derp::{self, Derp, Mailbox};
use crate::history::History;
use crate::identity::Identity;
use crate::ktls::Offload;
use crate::metering::{self, Metering};
use crate::tailnet::Tailnets;
use crate::udp::{self, ShardSockets, Udp};
use crate::wireguard::{self, WireGuard};
use crate::{Addresses, Error, ErrorKind, Io, Relay, admin, admission, front_door};

pub(crate) fn start(settings: Settings) -> Result<Relay, Error> {
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    let pins = placement::plan(&settings, cpus)?;
    let (shards, memory) = (pins.len(), host::memory_limit());
    let budget = Budget::new(memory, shards);
    admin::check(&settings)?;
    wireguard::check_ports(&settings)?;
    let proxies = front_door::Proxies::parse(&settings)?;
    let site = crate::site::Site::new(&settings.site)?;
    let driver = choose_driver(settings.io)?;
    let open_files = host::raise_file_limit().ok();

    let congestion = settings.tcp_congestion.as_deref();
    let derp_listener = settings.derp.map(|address| listen_for_derp(address, congestion)).transpose()?;
    derp_listener.iter().try_for_each(|listener| settings.timeouts.apply(listener))?;
    let admin_listener = settings.admin.map(|address| listen("the admin listener", address)).transpose()?;
    let http_listener =
        settings.http.map(|address| listen("plain HTTP (the http option)", address)).transpose()?;
    let sockets = udp::bind(&settings, shards, budget)?;
    let (table, buffer_bytes) =
        (Arc::<relayd_sessions::Table>::default(), settings.udp_buffer.unwrap_or(budget.udp_socket_bytes));
    let (wireguard, wireguard_sockets) = WireGuard::bind(&settings, shards, buffer_bytes, &table)?;
    let addresses = Addresses {
        wireguard_hub: wireguard.hub_address(),
        derp: derp_listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        admin: admin_listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        http: http_listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        stun: sockets.stun_address(),
        peer_relay: sockets.peer_relay_address(),
    };

    let (derp, mailboxes) = Derp::new(shards, budget.queue_bytes);
    let udp = Udp::new(&settings, &addresses, shards)?;
    let mut identity = Identity::load(&settings)?;
    let clock = Clock::start();
    let context = Arc::new(Context {
        metering: Metering::new(metering::Policy::parse(&settings)?, clock),
        udp,
        ktls: Offload::prepare(settings.ktls, identity.tls.as_mut())?,
        identity,
        tailnets: Tailnets::load(&settings)?,
        admission: admission::Admission::load(&settings)?,
        allocator: crate::allocator::Allocator::new(&settings),
        mesh: crate::mesh::Mesh::new(&settings)?,
        site,
        history: History::default(),
        settings,
        addresses,
        proxies,
        driver,
        shards,
        budget,
        clock,
        table,
        wireguard,
        derp,
        events: broadcast::Sender::new(EVENT_BACKLOG),
        stopping: CancellationToken::new(),
    });

    admission::check_not_left_open(&context)?;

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
    running.spawn("relayd".into(), move |ready| {
        run_front_door(shared, [derp_listener, admin_listener, http_listener], threads, ready)
    })?;

    let driver = if driver == Driver::Uring { "io_uring" } else { "epoll" };
    let (pinned, memory_mib) = (pins.iter().any(Option::is_some), memory.map(|bytes| bytes >> 20));
    tracing::info!(driver, shards, pinned, memory_mib, open_files, "relay started");
    if addresses.derp.is_some() {
        tracing::info!("{}", admission::describe(&context));
    }
    Ok(Relay { context, running })
}

fn choose_driver(io: Io) -> Result<Driver, Error> {
    if io == Io::Epoll {
        return Ok(Driver::Epoll);
    }
    match Driver::probe_uring() {
        Ok(()) => Ok(Driver::Uring),
        Err(error) if io == Io::Auto => {
            tracing::info!("using epoll, because io_uring is not available: {error}");
            Ok(Driver::Epoll)
        }
        Err(error) => Err(Error::new(
            ErrorKind::System,
            format!(
                "io_uring is not available: {error}. A seccomp profile such as Docker's, or the sysctl \
                 kernel.io_uring_disabled, may deny it. Allow it there, or set io to auto or epoll."
            ),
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
    let served = runtime.block_on(async {
        let [derp, admin, http] =
            listeners.map(|listener| listener.map(tokio::net::TcpListener::from_std).transpose());
        let (derp, admin, http) = (derp?, admin?, http?);
        tokio::spawn(crate::allocator::serve(context.clone()));
        if let Some(listener) = derp {
            front_door::spawn(context.clone(), listener, threads, bridges.clone());
        }
        if let Some(listener) = admin {
            tokio::spawn(admin::serve(context.clone(), listener));
        }
        if let Some(listener) = http {
            tokio::spawn(crate::plain_http::serve(context.clone(), listener));
        }
        tokio::spawn(crate::identity::maintain(context.clone()));
        tokio::spawn(udp::maintain(context.clone()));
        tokio::spawn(udp::discover(context.clone()));
        tokio::spawn(admission::keep_checking(context.clone()));
        context.tailnets.spawn(&context);
        context.wireguard.spawn(&context);
        crate::site::keep_fresh(&context);
        metering::spawn(&context);
        tokio::spawn(crate::mesh::maintain(context.clone()));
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
