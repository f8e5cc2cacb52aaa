//! The public handle: starting, asking, reloading and stopping a relay, and what a builder can do without one.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use relayd_derp::Close;
use relayd_runtime::{Driver, vital};

use crate::api::invalid;
use crate::base::identity::{Identity, rotation};
use crate::base::state_dir::StateDir;
use crate::config::{
    Config, ForwardSetting, HubOptions, IdentityOptions, MeshOptions, Settings, SiteOptions, StateOptions,
    derp_map,
};
use crate::control::admission::Sources;
use crate::control::kick;
use crate::flow_store::Save;
use crate::report::Detail;
use crate::services::Services;
use crate::start::{self, Plan, Running, check_ports};
use crate::{
    Addresses, Builder, DerpMap, DiscoKey, Endpoint, Error, Events, Io, MachineUsage, NodeKey, Problem,
    Reloaded, Sessions, Stats, Tls,
};

impl Builder {
    /// Binds every listener and starts serving. On an error nothing is left running.
    pub fn start(self) -> Result<Relay, Error> {
        start::start(self.0).map(|(services, running)| Relay { services, running })
    }
}

/// A running relay. Dropping it shuts it down, as [`Relay::shutdown`] does.
pub struct Relay {
    pub(crate) services: Arc<Services>,
    pub(crate) running: Running,
}

impl Relay {
    /// Begins to describe a relay.
    pub fn builder() -> Builder {
        Builder(Settings::default())
    }

    /// The addresses that it has bound.
    pub fn addresses(&self) -> Addresses {
        self.services.addresses
    }

    /// The DERP server's public key.
    pub fn key(&self) -> NodeKey {
        self.services.identity.key.node_key()
    }

    /// What the admin listener asks for: the token that was set, or else the one that the relay made. `None` if it is off.
    pub fn admin_token(&self) -> Option<String> {
        self.services.admin_token.get()
    }

    /// The driver in use. Never [`Io::Auto`].
    pub fn io(&self) -> Io {
        match self.services.core.driver {
            Driver::Uring => Io::Uring,
            Driver::Epoll => Io::Epoll,
        }
    }

    /// The entry that tells clients about this relay. Fails if it serves neither DERP nor STUN.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        let map = derp_map(&self.services.applied.lock(), self.services.addresses)?;
        Ok(map.pinned(&self.services.identity.pins()))
    }

    /// Counts since it started.
    pub fn stats(&self) -> Stats {
        self.services.reporter.snapshot(Detail::Counts).stats
    }

    /// Who is using it now.
    pub fn sessions(&self) -> Sessions {
        self.services.reporter.snapshot(Detail::Sessions).sessions
    }

    /// What is wrong now, failures first.
    pub fn problems(&self) -> Vec<Problem> {
        self.services.monitor.look()
    }

    /// What each machine has sent in a month such as `2027-01`, or in this one. The heaviest is first. It may wait
    /// for the disk.
    pub fn usage(&self, month: Option<&str>) -> Result<Vec<MachineUsage>, Error> {
        self.services.udp.kernel.count();
        let rows = self.services.metering.usage(month)?.machines.into_iter();
        Ok(rows
            .map(|row| MachineUsage {
                tenant: row.tenant,
                machine: row.machine,
                key: row.key,
                bytes: row.bytes,
            })
            .collect())
    }

    /// Ends the traffic of the machines that `who` names, and keeps them out for `time`, also across restarts. A time
    /// of zero lets them back in. Returns the names of those that were here. It may wait for the disk.
    ///
    /// `who` is as for [`Limits::machines`](crate::Limits::machines).
    pub fn kick(&self, who: &str, time: Duration) -> Result<Vec<String>, Error> {
        kick::kick(&self.services.derp, &self.services.udp, who, time)
    }

    /// Takes no new DERP clients or endpoints, and moves those that it has to the region's other servers over `time`. It returns at once.
    pub fn drain(&self, time: Duration) -> Result<(), Error> {
        crate::control::drain::set(&self.services.derp, Some(time))
    }

    /// Ends a drain.
    pub fn resume(&self) -> Result<(), Error> {
        crate::control::drain::set(&self.services.derp, None)
    }

    /// Makes a peer-relay endpoint for two clients, or returns the one that they have.
    pub fn allocate(&self, a: DiscoKey, b: DiscoKey) -> Result<Endpoint, Error> {
        self.services.udp.peer_relay.allocate([a, b], None)
    }

    /// Ends a key's traffic on every protocol, and says whether it had any.
    ///
    /// A login that is under way ends too. The client may log in again unless admission refuses it.
    pub fn disconnect(&self, key: NodeKey) -> bool {
        let account = self.services.core.table.find(&key);
        let connections = account.map(|account| account.expel(Close::Disconnected)).unwrap_or_default();
        for connection in connections.iter() {
            self.services.derp.close(connection, Close::Disconnected);
        }
        self.services.udp.all().fold(!connections.is_empty(), |any, service| service.disconnect(&key) | any)
    }

    /// Ends once each of the relay's runtimes has taken a turn, so a watchdog can put a time limit on it. Works on
    /// any async runtime.
    pub async fn responsive(&self) {
        if let Some(front_door) = self.services.front_door.get() {
            let _ = front_door.spawn(async {}).await;
        }
        self.services.derp.ping().await;
    }

    /// Subscribes to what happens from now on.
    pub fn events(&self) -> Events {
        Events(self.services.core.events.subscribe())
    }

    /// Stores the UDP flows, stops accepting, gives queued packets two seconds to leave, closes every socket and ends every
    /// thread. It blocks until then.
    pub fn shutdown(self) {}

    /// The same without blocking the caller's thread. Works on any async runtime.
    pub async fn shutdown_async(mut self) {
        let store = self.services.flow_store.clone();
        if let Some(front_door) = self.services.front_door.get() {
            let _ = front_door.spawn_blocking(move || store.save(Save::Last)).await;
        }
        self.running.stop().await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.services.flow_store.save(Save::Last);
    }
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Relay").field("addresses", &self.services.addresses).finish_non_exhaustive()
    }
}

// Changes a running relay's settings, wholly or not at all.

impl Relay {
    /// Applies what `builder` says of admission, limits, mesh peers, tailnets, the hub's members, forwarded ports,
    /// advertised addresses, the bridge, trusted proxies, certificate files and the admin token, and reads every file again.
    /// What stays the same is not disturbed, and what is removed ends at once. Every other setting keeps its value
    /// until a restart; the hub's address goes by the name `wireguard`.
    ///
    /// It blocks while it reads files and looks names up. On an error nothing has changed, and so no key is revoked:
    /// call it again.
    pub fn reconfigure(&self, builder: Builder) -> Result<Reloaded, Error> {
        let outcome = self.apply(builder);
        self.services.reporter.notes.lock().refused_reload = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    /// Lists a reload that failed before it got here, as when a config file did not parse, among the
    /// [problems](Self::problems). The next one that works clears it.
    pub fn note_refused_reload(&self, why: impl Into<String>) {
        self.services.reporter.notes.lock().refused_reload = Some(why.into());
    }

    fn apply(&self, builder: Builder) -> Result<Reloaded, Error> {
        let services = &self.services;
        let Builder(mut settings) = builder;
        let mut applied = services.applied.lock();
        let reloaded = hold_back(&mut settings, &applied)?;
        let config = Config::parse(&settings)?;
        check_ports(&config)?;
        let sources = Sources::load(&config.admission, &config.state, config.has_tailnets())?;
        services.control.admission.check_stays_private(&sources)?;
        #[cfg(feature = "tailnet")]
        let nodes = services.tailnet.tailnets.prepare(&config.tailnets, &config.state)?;
        let forwards = services.udp.forwards.bind(&config.forwards)?;
        // It checks and applies in one step, so nothing that can fail may follow it.
        services.identity.reload_certificate(&config.identity.tls)?;

        let _on_front_door = services.front_door.get().map(|runtime| runtime.enter());
        #[cfg(feature = "tailnet")]
        crate::control::tailnet::replace(&services.tailnet, nodes);
        services.control.admission.replace(sources);
        // A block may go by a name that this reload brings.
        for account in services.core.table.accounts().iter().filter(|account| account.pass().is_some()) {
            services.derp.follow_tenant(account, || {
                account.set_machine(services.control.admission.machine_of(&account.key))
            });
        }
        services.control.allocator.set_for_anyone(config.allocate_for_anyone);
        services.udp.peer_relay.bridge.mode.store(config.bridge);
        services.metering.replace(&config.metering);
        services.control.mesh.replace(config.mesh);
        for (fleet, address) in services.control.fleet.iter().zip(config.database) {
            fleet.set_address(address);
        }
        services.reporter.edge.proxies.replace(config.proxies);
        services.admin_token.replace(config.admin.as_ref());
        for (hub, options) in services.udp.hub.iter().zip(&config.hub) {
            hub.set_members(options);
        }
        if let Some(options) = config.peer_relay.filter(|_| settings.advertise != applied.advertise) {
            services.udp.peer_relay.advertise(&options, config.identity.host.as_ref());
        }
        for service in services.udp.forwards.replace(forwards) {
            for shard in &services.added_services {
                drop(shard.try_send(service.clone()));
            }
            tokio::spawn(vital(service.maintain()));
        }
        services.reporter.notes.lock().map = derp_map(&settings, services.addresses).ok();
        kick::enforce(&services.derp, &services.udp);
        services.reporter.notes.lock().needs_restart.clone_from(&reloaded.needs_restart);
        *applied = settings;
        Ok(reloaded)
    }
}

/// Puts back what only a restart can change, and what depends on that.
fn hold_back(settings: &mut Settings, applied: &Settings) -> Result<Reloaded, Error> {
    // These may wait for a restart, and a fault in them should not.
    SiteOptions::parse(settings)?;
    HubOptions::parse(settings)?;

    let mut held_back = Vec::new();
    // The new socket could not be bound beside the old one, and a refusal would hold up every revocation.
    let overlaps = |new: SocketAddr, old: SocketAddr| {
        new != old
            && new.port() == old.port()
            && new.port() != 0
            && [new, old].iter().any(|it| it.ip().is_unspecified())
    };
    let is_moved = |old: &ForwardSetting| {
        let mut wanted = settings.forwards.iter().map(|new| new.listen);
        !wanted.clone().any(|new| new == old.listen) && wanted.any(|new| overlaps(new, old.listen))
    };
    if applied.forwards.iter().any(is_moved) {
        settings.forwards.clone_from(&applied.forwards);
        held_back.push("wireguard_forward");
    }
    if settings.hub.is_some() != applied.hub.is_some() {
        settings.hub_members.clone_from(&applied.hub_members);
    }
    let mut reloaded = settings.keep_fixed(applied);
    reloaded.needs_restart.extend(held_back);
    Ok(reloaded)
}

// What a builder can do without opening a port.

impl Builder {
    /// Finds the first fault in the settings, or in the files that they name. Opens no port and writes no file,
    /// so [`Self::start`] can still fail on a busy port or on what the kernel refuses.
    pub fn check(&self) -> Result<(), Error> {
        Plan::new(&Settings { dry_run: true, ..self.0.clone() }).map(drop)
    }

    /// Makes the server key and the self-signed certificate if they are missing, as the first start would.
    pub fn prepare(&self) -> Result<(), Error> {
        Identity::load(&IdentityOptions::parse(&self.0)?, &StateOptions::of(&self.0)).map(drop)
    }

    /// [`Self::derp_map`], with the other servers of the region, which must be running. Each is named as for [`Self::mesh_with`], and is
    /// believed for knowing the mesh key. Needs a tokio runtime.
    pub async fn region_map(&self, servers: &[String]) -> Result<DerpMap, Error> {
        let options = MeshOptions::parse(&Settings { mesh_with: servers.to_vec(), ..self.0.clone() })?;
        let mut map = self.derp_map()?;
        map.others = crate::control::mesh::introduction::gather(&options, map.region).await?;
        Ok(map)
    }

    /// The DERP map entry of a relay started with these settings. Opens no port and writes no file.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        let map =
            derp_map(&self.0, Addresses { derp: self.0.derp, stun: self.0.stun, ..Addresses::default() })?;
        if map.has_port_zero() {
            return Err(invalid(
                "port 0 is chosen anew at each start; set a fixed port, or ask the running relay",
            ));
        }
        Ok(map.pinned(&Identity::stored_pins(&IdentityOptions::parse(&self.0)?, &StateOptions::of(&self.0))?))
    }

    /// Makes a second self-signed certificate, unless a rotation is under way, and returns the entry that pins it.
    ///
    /// Within seconds a running relay gives it to clients that ask for `server_name`, and the old one to all others.
    /// The default name is not in DNS, so the entry must have an address, and gets a second node for clients behind a proxy.
    pub fn begin_rotation(&self, server_name: Option<&str>) -> Result<DerpMap, Error> {
        let (state, identity) = self.self_signed_state()?;
        if server_name.is_none() && !self.derp_map()?.has_address() {
            return Err(invalid(
                "the new certificate needs a name of its own; give another DNS name of this host as the server \
                 name, or set public-ip",
            ));
        }
        rotation::begin(&state, identity.host.as_ref(), server_name)?;
        self.derp_map()
    }

    /// Makes that certificate the only one. Clients that still have the old entry then cannot connect.
    pub fn finish_rotation(&self) -> Result<(), Error> {
        let (state, identity) = self.self_signed_state()?;
        rotation::finish(&state, identity.host.as_ref())
    }

    fn self_signed_state(&self) -> Result<(StateDir, IdentityOptions), Error> {
        let identity = IdentityOptions::parse(&self.0)?;
        match StateDir::of(&StateOptions::of(&self.0))? {
            Some(state) if identity.tls == Tls::SelfSigned => Ok((state, identity)),
            _ => Err(invalid(
                "only a self-signed certificate in a state directory is rotated; renew any other",
            )),
        }
    }
}
