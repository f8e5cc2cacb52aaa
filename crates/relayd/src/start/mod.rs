//! Starts a relay whole or not at all.
//!
//! [`plan`] finds what is wrong with the settings before a port opens. This file builds each layer on those before it. Then
//! [`threads`] starts the shards, and [`front_door`] gives the slow work to its runtime.

mod front_door;
mod plan;
mod threads;

use std::net::TcpListener;
use std::sync::{Arc, OnceLock};
use std::time::SystemTime;

use parking_lot::Mutex;
use relayd_common::limits::metering::{USAGE_ROWS, USAGE_ROWS_IN_MEMORY};
use relayd_common::limits::shard::EVENT_BACKLOG;
use relayd_common::limits::wireguard::FORWARDS;
use relayd_common::offload::LiveOffloads;
use relayd_common::{Budget, Resources, Share, Tally};
use relayd_runtime::{Clock, Driver, host, spawn_vital};
use relayd_sessions::Table;
use relayd_wire::finding::Finding;
use tokio::sync::{broadcast, mpsc};

use self::front_door::FrontDoor;
pub(crate) use self::plan::{Plan, check_ports};
pub(crate) use self::threads::Running;
use self::threads::thread_error;
use crate::base::budget::Shares;
use crate::base::core::Core;
use crate::base::ktls::Offload;
use crate::base::ledger::{FlowChanges, Ledger, Now, Room};
use crate::base::metering::Metering;
use crate::base::state_dir::StateDir;
use crate::base::{listen, process};
use crate::config::{self, Config, Settings};
use crate::control::Control;
use crate::control::admission::Admission;
use crate::control::allocator::Allocator;
use crate::control::fleet::Fleet;
use crate::control::mesh::Mesh;
use crate::control::stored_endpoints::StoredEndpoints;
use crate::dataplane::derp::{self, Derp};
use crate::dataplane::udp::UdpEnv;
use crate::dataplane::{Kernel, UdpServices};
use crate::edge::front_door::{Edge, Proxies};
use crate::edge::site::{Bootstrap, Pages};
use crate::flow_store::FlowStore;
use crate::report::admin::Token;
use crate::report::{Detail, Facts, Monitor, Notes, Reporter, varz};
use crate::services::Services;
use crate::{Addresses, Error};

/// Descriptors that the relay opens after it has counted those that are open.
const STARTUP_DESCRIPTORS: usize = 12;
/// Threads that run handshakes, HTTP and the admin listener.
const MAX_FRONT_DOOR_THREADS: usize = 16;

pub(crate) fn start(mut settings: Settings) -> Result<(Arc<Services>, Running), Error> {
    let Plan { config, sources, mut identity, tailnets } = Plan::new(&settings)?;
    let shards = config.runtime.pins.len();
    if config.runtime.raise_file_limit {
        let _ = host::raise_file_limit();
    }
    let (mut running, driver, io) = threads::start_shards(config.runtime.io, &config.runtime.pins)?;
    let listeners = listen::listen_all(&config, std::mem::take(&mut settings.inherited))?;

    let open_files = host::file_limit().unwrap_or(usize::MAX);
    let udp_ports = UdpServices::ports(&config).iter().filter(|(_, address)| address.is_some()).count();
    // Each UDP socket is open twice, once for its count of overflows. Each shard has an alarm too.
    let own_files =
        process::open_files().unwrap_or(0.0) as usize + shards * (2 * udp_ports + 1) + STARTUP_DESCRIPTORS;
    let resources =
        Resources { descriptors: open_files.saturating_sub(own_files), ..config.runtime.resources };
    let mut budget = Budget::new(resources, shards);
    let mut conditions = Vec::new();
    if let Some(listener) = &listeners.derp {
        conditions.push(listen::tune_for_derp(listener, config.derp.congestion.as_deref())?);
        conditions.extend(listen::bound_tcp_buffers(listener, &mut budget));
        config.derp.timeouts.apply(listener)?;
    }
    conditions.push(io);
    let (ktls, tls) =
        identity.tls.as_mut().map(|tls| Offload::prepare(config.derp.ktls, tls)).transpose()?.unzip();
    conditions.extend(tls);

    let peers = Share::new(budget.peer_bytes);
    let (clock, table) = (Clock::start(), Table::new(peers.clone(), budget.udp_sessions));
    let state = StateDir::of(&config.state)?;
    if state.is_none() && config.metering.rules.has_quota() {
        tracing::warn!("there is no state directory, so a restart sets the month's usage back to zero");
    }
    let room = Room {
        in_a_month: if state.is_some() { USAGE_ROWS } else { USAGE_ROWS_IN_MEMORY },
        unsaved: budget.ledger_rows,
    };
    let core = Arc::new(Core {
        ledger: Ledger::open(state.clone(), table.journal.clone(), room, Now::at(clock.now()))?,
        clock,
        table,
        driver,
        shards,
        offloads: Arc::new(LiveOffloads::new(config.offloads)),
        events: broadcast::Sender::new(EVENT_BACKLOG),
        stopping: running.stopping.clone(),
        drain: Default::default(),
    });
    core.table.flows.subscribe(Arc::<FlowChanges>::downgrade(&core.ledger.flow_changes));
    let identity = Arc::new(identity);
    let metering = Arc::new(Metering::new(&config.metering, budget.ledger_rows, core.clone()));
    // The clients of forwarded ports have a socket each, and get at most half of the descriptors.
    let forward_sockets = (budget.descriptors / 2).min(budget.udp_sessions);
    let set_aside = if config.forwards.is_empty() { 0 } else { forward_sockets };
    let shares = Arc::new(Shares::new(budget, peers, budget.descriptors - set_aside));

    let (derp, mailboxes) = Derp::new(&config.derp, core.clone(), shares.clone(), metering.clone());
    let forwarding_ports = udp_ports - usize::from(config.stun.is_some());
    let env = UdpEnv {
        core: core.clone(),
        metering: metering.clone(),
        derp: derp.clone(),
        budget,
        buffer_bytes: config.runtime.udp_buffer.unwrap_or(budget.udp_socket_bytes(forwarding_ports)),
        forward_sockets: Share::new(forward_sockets),
        borrowed_sockets: config.forwards.is_empty().then(|| shares.descriptors.clone()),
        stored_as: state
            .as_ref()
            .map(|_| config.identity.host.as_ref().map(ToString::to_string).unwrap_or_default()),
    };
    let udp = Arc::new(UdpServices::bind(&config, &env)?);
    conditions.splice(..0, udp_buffers(&udp));
    let bound = |listener: &Option<TcpListener>| listener.as_ref()?.local_addr().ok();
    let addresses = Addresses {
        derp: bound(&listeners.derp),
        admin: bound(&listeners.admin),
        http: bound(&listeners.http),
        stun: udp.stun.port.address,
        peer_relay: udp.peer_relay.port.address,
        wireguard_hub: udp.hub.as_ref().and_then(|hub| hub.address()),
    };

    let Config { runtime, admin, proxies, site, mesh, database, allocate_for_anyone, .. } = config;
    let admission = Admission::new(sources, tailnets.clone(), derp.clone(), udp.peer_relay.clone());
    let allocator =
        Allocator::new(addresses.derp.is_some(), core.clone(), tailnets.clone(), udp.peer_relay.clone());
    allocator.set_for_anyone(allocate_for_anyone);
    let mesh = Mesh::new(mesh, identity.clone(), derp.clone(), tailnets.clone());
    let fleet = database.map(|address| Fleet::new(address, derp.clone(), udp.clone()));
    let control =
        Control { admission: admission.clone(), allocator, directory: tailnets.clone(), mesh, fleet };

    let map = config::derp_map(&settings, addresses).ok();
    let reporter = Arc::new(Reporter {
        facts: Arc::new(Facts {
            started: SystemTime::now(),
            driver,
            shards,
            addresses,
            server_key: identity.key.node_key(),
            conditions,
        }),
        identity: identity.clone(),
        derp: derp.clone(),
        udp: udp.clone(),
        control: control.clone(),
        edge: Arc::new(Edge {
            proxies: Proxies::new(proxies),
            bootstrap: Arc::new(Bootstrap::new(&site.bootstrap)),
            arrivals: Default::default(),
        }),
        admin_refusals: Tally::default(),
        notes: Mutex::new(Notes { map, ..Notes::default() }),
    });
    let pages = Arc::new(Pages {
        options: site,
        bootstrap: reporter.edge.bootstrap.clone(),
        render_varz: varz_of(reporter.clone()),
        introduce: Box::new({
            let reporter = reporter.clone();
            move |challenge| reporter.introduce(challenge)
        }),
    });
    let endpoints = StoredEndpoints::load(udp.peer_relay.clone(), admission.clone(), tailnets.clone());
    let (added_services, additions): (_, Vec<_>) = (0..shards).map(|_| mpsc::channel(2 * FORWARDS)).unzip();
    let services = Arc::new(Services {
        flow_store: FlowStore::new(core.clone(), udp.clone(), endpoints),
        monitor: Monitor::new(reporter.clone()),
        admin_token: Arc::new(Token::new(admin.as_ref(), state)),
        #[cfg(feature = "tailnet")]
        tailnet: Arc::new(crate::control::tailnet::Handles {
            core: core.clone(),
            tailnets: tailnets.clone(),
            identity: identity.clone(),
            admission: admission.clone(),
            derp: derp.clone(),
            derp_port: addresses.derp.map(|address| settings.public_derp_port.unwrap_or(address.port())),
            peer_relay: udp.peer_relay.clone(),
        }),
        applied: Mutex::new(settings.clone()),
        added_services,
        settings,
        addresses,
        core,
        identity,
        metering,
        derp,
        udp,
        control,
        reporter,
        front_door: OnceLock::new(),
    });

    for (index, (mailbox, mut additions)) in mailboxes.into_iter().zip(additions).enumerate() {
        let services = services.clone();
        let serve = move |ready: threads::Ready| async move {
            Kernel::drop_capabilities();
            let _ = ready.send(services.udp.all().try_for_each(|service| service.serve(index)));
            spawn_vital(move || async move {
                while let Some(service) = additions.recv().await {
                    if let Err(error) = service.serve(index) {
                        tracing::error!("shard {index} cannot serve a port that was added: {error}");
                    }
                }
            });
            derp::serve_shard(services.derp.clone(), index, mailbox).await;
        };
        running.employ_shard(serve).map_err(thread_error)?;
    }
    let front_door = FrontDoor {
        services: services.clone(),
        shares: shares.clone(),
        listeners,
        threads: runtime.cpus.min(MAX_FRONT_DOOR_THREADS),
        ktls: ktls.flatten(),
        pages,
    };
    running.spawn("relayd".into(), move |ready| front_door.run(ready)).map_err(thread_error)?;
    if services.udp.kernel.needs_thread() {
        let udp = services.udp.clone();
        let keep =
            move |ready: &threads::Ready| Driver::Epoll.run(udp.kernel.run(|| drop(ready.send(Ok(())))));
        running.spawn("relayd-kernel".into(), keep).map_err(thread_error)?;
    }
    services.udp.kernel.check()?;

    tracing::info!(
        driver = if driver == Driver::Uring { "io_uring" } else { "epoll" },
        shards,
        pinned = runtime.pins.iter().any(Option::is_some),
        memory_mib = budget.memory >> 20,
        open_files,
        most_clients = shares.most_clients(services.identity.tls.is_some()),
        "relay started"
    );
    if addresses.derp.is_some() {
        tracing::info!("{}", services.control.admission.describe());
    }
    Ok((services, running))
}

fn varz_of(reporter: Arc<Reporter>) -> Box<dyn Fn() -> String + Send + Sync> {
    Box::new(move || varz::render(&reporter.snapshot(Detail::Sessions)))
}

/// One sysctl serves every socket, so one warning is enough.
fn udp_buffers(udp: &UdpServices) -> Option<Finding> {
    let both = [&udp.peer_relay.port.buffers, &udp.stun.port.buffers].map(Option::as_ref);
    let problem = both.iter().flatten().find_map(|buffers| buffers.advice());
    if let Some(advice) = &problem {
        tracing::warn!("{advice}");
    }
    both.into_iter().flatten().next().map(|buffers| Finding::new(&buffers.check, &buffers.seen, problem))
}
