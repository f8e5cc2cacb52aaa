//! Starts a relay whole or not at all, and stops it.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::num::NonZero;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use relayd_common::limits::derp::{LISTEN_BACKLOG, QUEUE_BUDGET_BYTES};
use relayd_common::limits::shard::{DRAIN, EVENT_BACKLOG, MAX_FRONT_DOOR_THREADS, MAX_SHARDS};
use relayd_runtime::{Clock, Driver, bind_socket, host};
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

use crate::builder::Settings;
use crate::context::Context;
use crate::derp::{self, Derp, Mailbox};
use crate::history::History;
use crate::identity::Identity;
use crate::tailnet::Tailnets;
use crate::udp::{self, ShardSockets, Udp};
use crate::{Addresses, Error, ErrorKind, Io, Relay, admin, admission, front_door};

pub(crate) fn start(settings: Settings) -> Result<Relay, Error> {
    let cpus = thread::available_parallelism().map_or(1, NonZero::get);
    let shards = settings.shards.unwrap_or(cpus.min(MAX_SHARDS));
    if !(1..=MAX_SHARDS).contains(&shards) {
        return Err(Error::new(
            ErrorKind::Invalid,
            format!("shards is {shards}: choose from 1 to {MAX_SHARDS}"),
        ));
    }
    admin::check(&settings)?;
    let driver = choose_driver(settings.io)?;
    let open_files = host::raise_file_limit().ok();

    let derp_listener = settings.derp.map(|address| listen("DERP", address)).transpose()?;
    let admin_listener = settings.admin.map(|address| listen("the admin listener", address)).transpose()?;
    let sockets = udp::bind(&settings, shards)?;
    let addresses = Addresses {
        derp: derp_listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        admin: admin_listener.as_ref().and_then(|listener| listener.local_addr().ok()),
        stun: sockets.stun_address(),
        peer_relay: sockets.peer_relay_address(),
    };

    let (derp, mailboxes) = Derp::new(shards, QUEUE_BUDGET_BYTES);
    let context = Arc::new(Context {
        udp: Udp::new(&settings, &addresses, shards)?,
        identity: Identity::load(&settings)?,
        tailnets: Tailnets::load(&settings)?,
        history: History::default(),
        settings,
        addresses,
        driver,
        shards,
        clock: Clock::start(),
        table: Arc::default(),
        derp,
        events: broadcast::Sender::new(EVENT_BACKLOG),
        stopping: CancellationToken::new(),
    });

    admission::check_not_left_open(&context)?;

    let mut running = Running { stopping: context.stopping.clone(), threads: Vec::new() };
    for (index, (mailbox, sockets)) in mailboxes.into_iter().zip(sockets.into_shards()).enumerate() {
        let context = context.clone();
        running.spawn(format!("relayd-shard-{index}"), move |ready| {
            run_shard(context, index, mailbox, sockets, ready)
        })?;
    }
    let (shared, threads) = (context.clone(), cpus.min(MAX_FRONT_DOOR_THREADS));
    running.spawn("relayd".into(), move |ready| {
        run_front_door(shared, derp_listener, admin_listener, threads, ready)
    })?;

    let driver = if driver == Driver::Uring { "io_uring" } else { "epoll" };
    tracing::info!(driver, shards, open_files, "relay started");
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

fn listen(service: &str, address: SocketAddr) -> Result<TcpListener, Error> {
    // Accepted sockets inherit these options, which saves setting them for each client.
    let prepare = |socket: &socket2::Socket| socket.set_reuse_address(true).and(socket.set_tcp_nodelay(true));
    let bound = bind_socket(address, socket2::Type::STREAM, prepare);
    let listening = bound.and_then(|socket| socket.listen(LISTEN_BACKLOG).map(|()| socket.into()));
    listening.map_err(|error| bind_error(service, address, error))
}

pub(crate) fn bind_error(service: &str, address: SocketAddr, error: io::Error) -> Error {
    let port = address.port();
    let fix = match error.kind() {
        io::ErrorKind::AddrInUse => {
            format!("Stop what holds it (`ss -tulpn sport = :{port}` names it), or choose another port.")
        }
        io::ErrorKind::PermissionDenied => "Ports below 1024 need a privilege: grant CAP_NET_BIND_SERVICE \
            (`setcap cap_net_bind_service=+ep` on the binary), or choose a higher port."
            .into(),
        io::ErrorKind::AddrNotAvailable => {
            format!("No interface here has that address. Behind NAT, listen on every interface with :{port}.")
        }
        _ => "Check the address.".into(),
    };
    Error::new(ErrorKind::Bind, format!("cannot listen on {address} for {service}: {error}. {fix}"))
}

/// A thread reports once on this whether it is serving.
type Ready = mpsc::SyncSender<io::Result<()>>;

fn run_shard(
    context: Arc<Context>,
    index: usize,
    mailbox: Mailbox,
    sockets: ShardSockets,
    ready: &Ready,
) -> io::Result<()> {
    // With fewer shards than CPUs, as under a cgroup quota, every relay on the host would crowd the first CPUs.
    let cpus = host::allowed_cpus();
    if cpus.len() == context.shards
        && let Err(error) = host::pin_to_cpu(cpus[index])
    {
        tracing::warn!("shard {index} is not pinned to a CPU: {error}");
    }
    context.driver.run(async {
        let _ = ready.send(udp::serve_shard(&context, index, sockets));
        derp::serve_shard(context.clone(), index, mailbox).await;
    })
}

fn run_front_door(
    context: Arc<Context>,
    derp: Option<TcpListener>,
    admin: Option<TcpListener>,
    threads: usize,
    ready: &Ready,
) -> io::Result<()> {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(threads).thread_name("relayd-door").enable_all().build()?;
    let served = runtime.block_on(async {
        let [derp, admin] =
            [derp, admin].map(|listener| listener.map(tokio::net::TcpListener::from_std).transpose());
        let (derp, admin) = (derp?, admin?);
        if let Some(listener) = derp {
            front_door::spawn(context.clone(), listener, threads);
        }
        if let Some(listener) = admin {
            tokio::spawn(admin::serve(context.clone(), listener));
        }
        tokio::spawn(udp::maintain(context.clone()));
        tokio::spawn(udp::discover(context.clone()));
        context.tailnets.spawn(&context);
        let _ = ready.send(Ok(()));
        context.stopping.cancelled().await;
        Ok(())
    });
    runtime.shutdown_timeout(DRAIN);
    served
}

/// A relay's threads. Dropping this ends them.
pub(crate) struct Running {
    stopping: CancellationToken,
    threads: Vec<(JoinHandle<()>, CancellationToken)>,
}

impl Running {
    /// Starts a thread and waits until it serves.
    fn spawn(
        &mut self,
        name: String,
        run: impl FnOnce(&Ready) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let ((ready, readiness), ended) = (mpsc::sync_channel(2), CancellationToken::new());
        let end = ended.clone().drop_guard();
        let spawned = thread::Builder::new().name(name.clone()).spawn(move || {
            let _end = end;
            let _ = ready.send(run(&ready));
        });
        let started = spawned.and_then(|thread| {
            self.threads.push((thread, ended));
            readiness.recv().unwrap_or_else(|_| Err(io::Error::other("it ended")))
        });
        started.map_err(|error| {
            let fix = "Check the limits on threads, open files and locked memory, or use fewer shards.";
            Error::new(ErrorKind::System, format!("cannot start the thread {name}: {error}. {fix}"))
        })
    }

    pub async fn stop(&mut self) {
        self.stopping.cancel();
        for (_, ended) in &self.threads {
            ended.cancelled().await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopping.cancel();
        for (thread, _) in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
