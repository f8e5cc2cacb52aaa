//! Changes a running relay's settings, wholly or not at all.

use crate::base::metering::Policy;
use crate::config::{Config, MeshOptions, ProxyOptions, SiteOptions};
use crate::control::admission::Sources;
use crate::{Builder, Error, Relay};

impl Relay {
    /// Applies the admission, limits and mesh peers of `builder`, and reads the certificate files again. It
    /// blocks while it reads files. On an error nothing has changed, and so no key is revoked: call it again.
    ///
    /// Every other setting keeps its value until a restart. Those that `builder` would change are returned, by
    /// the names of their [`Builder`] methods, and as `wireguard` for any of the forwarder's or the hub's.
    pub fn reload(&self, builder: Builder) -> Result<Vec<&'static str>, Error> {
        let services = &self.services;
        let Builder(mut settings) = builder;
        // These wait for a restart, and a fault in them should not.
        ProxyOptions::parse(&settings)?;
        SiteOptions::parse(&settings)?;
        MeshOptions::parse(&settings)?;

        let mut waiting = settings.keep_fixed(&services.settings);
        // New peers would refuse the key that is in use.
        let keeps_mesh = waiting.contains(&"mesh_key");
        if keeps_mesh && std::mem::take(&mut settings.mesh_with) != services.settings.mesh_with {
            waiting.push("mesh_with");
        }
        let config = Config::parse(&settings)?;
        let sources = Sources::load(&config.admission, !services.directory.is_empty())?;
        services.admission.check_stays_private(&sources)?;
        let policy = Policy::load(&config.metering, &config.state)?;
        // It checks and applies in one step, so nothing that can fail may follow it.
        services.identity.reload_certificate(&config.identity.tls)?;

        services.admission.replace(sources);
        services.allocator.set_for_anyone(config.allocate_for_anyone);
        services.metering.replace(policy);
        if !keeps_mesh {
            services.mesh.set_peers(config.mesh.peers);
        }
        Ok(waiting)
    }
}
