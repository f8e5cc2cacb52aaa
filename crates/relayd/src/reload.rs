//! Changes a running relay's settings, wholly or not at all.

use std::net::SocketAddr;

use relayd_runtime::vital;

use crate::config::{Config, ForwardSetting, HubOptions, MeshOptions, Settings, SiteOptions, derp_map};
use crate::control::admission::Sources;
use crate::control::kick;
use crate::start::check_ports;
use crate::{Builder, Error, Relay, Reloaded};

impl Relay {
    /// As [`Self::reconfigure`], but returns only the settings that need a restart.
    pub fn reload(&self, builder: Builder) -> Result<Vec<&'static str>, Error> {
        self.reconfigure(builder).map(|reloaded| reloaded.needs_restart)
    }

    /// Applies what `builder` says of admission, limits, mesh peers, tailnets, the hub's members, forwarded ports,
    /// advertised addresses, trusted proxies, certificate files and the admin token, and reads every file again.
    /// What stays the same is not disturbed, and what is removed ends at once. Every other setting keeps its value
    /// until a restart; the hub's address goes by the name `wireguard`.
    ///
    /// It blocks while it reads files and looks names up. On an error nothing has changed, and so no key is revoked:
    /// call it again.
    pub fn reconfigure(&self, builder: Builder) -> Result<Reloaded, Error> {
        let outcome = self.apply(builder);
        *self.services.reporter.refused_reload.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome
    }

    /// Lists a reload that failed before it got here, as when a config file did not parse, among the
    /// [problems](Self::problems). The next one that works clears it.
    pub fn note_refused_reload(&self, why: impl Into<String>) {
        *self.services.reporter.refused_reload.lock() = Some(why.into());
    }

    fn apply(&self, builder: Builder) -> Result<Reloaded, Error> {
        let services = &self.services;
        let Builder(mut settings) = builder;
        let mut applied = services.applied.lock();
        let reloaded = hold_back(&mut settings, &applied)?;
        let config = Config::parse(&settings)?;
        check_ports(&config)?;
        let sources = Sources::load(&config.admission, config.has_tailnets())?;
        services.admission.check_stays_private(&sources)?;
        #[cfg(feature = "tailnet")]
        let nodes = services.tailnet.tailnets.prepare(&config.tailnets, &config.state)?;
        let forwards = services.udp.forwards.bind(&config.forwards)?;
        // It checks and applies in one step, so nothing that can fail may follow it.
        services.identity.reload_certificate(&config.identity.tls)?;

        let _on_front_door = services.front_door.get().map(|runtime| runtime.enter());
        #[cfg(feature = "tailnet")]
        crate::control::tailnet::replace(&services.tailnet, nodes);
        services.admission.replace(sources);
        // A block may go by a name that this reload brings.
        for account in services.core.table.accounts().iter().filter(|account| account.pass().is_some()) {
            services
                .derp
                .follow_tenant(account, || account.set_machine(services.admission.machine_of(&account.key)));
        }
        services.allocator.set_for_anyone(config.allocate_for_anyone);
        services.metering.replace(&config.metering);
        services.mesh.set_peers(config.mesh.peers);
        services.reporter.proxies.replace(config.proxies);
        services.admin_token.replace(config.admin.as_ref());
        services.udp.hub.iter().zip(&config.hub).for_each(|(hub, options)| hub.set_members(options));
        if let Some(options) = config.peer_relay.filter(|_| settings.advertise != applied.advertise) {
            services.udp.peer_relay.advertise(&options, config.identity.host.as_ref());
        }
        for service in services.udp.forwards.replace(forwards) {
            services.added_services.iter().for_each(|shard| drop(shard.try_send(service.clone())));
            tokio::spawn(vital(service.maintain()));
        }
        *services.reporter.map.lock() = derp_map(&settings, services.addresses).ok();
        kick::enforce(&services.derp, &services.udp);
        services.reporter.needs_restart.lock().clone_from(&reloaded.needs_restart);
        *applied = settings;
        Ok(reloaded)
    }
}

/// Puts back what only a restart can change, and what depends on that.
fn hold_back(settings: &mut Settings, applied: &Settings) -> Result<Reloaded, Error> {
    // These may wait for a restart, and a fault in them should not.
    SiteOptions::parse(settings)?;
    MeshOptions::parse(settings)?;
    HubOptions::parse(settings)?;

    let mut held_back = Vec::new();
    // New peers would refuse the key that is in use.
    if settings.mesh_key != applied.mesh_key && settings.mesh_with != applied.mesh_with {
        settings.mesh_with.clone_from(&applied.mesh_with);
        held_back.push("mesh_with");
    }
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
