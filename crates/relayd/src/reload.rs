//! Changes a running relay's settings, wholly or not at all.

use crate::builder::Settings;
use crate::front_door::Proxies;
use crate::{Builder, Error, Relay, admission, mesh, metering};

impl Relay {
    /// Applies the admission, limits and mesh peers of `builder`, and reads the certificate files again. It
    /// blocks while it reads files. On an error nothing has changed, and so no key is revoked: call it again.
    ///
    /// Every other setting keeps its value until a restart. Those that `builder` would change are returned, by
    /// the names of their [`Builder`] methods, and as `wireguard` for any of the forwarder's or the hub's.
    pub fn reload(&self, builder: Builder) -> Result<Vec<&'static str>, Error> {
        let (context, Builder(mut settings)) = (&self.context, builder);
        Proxies::parse(&settings)?;
        crate::site::Site::new(&settings.site)?;
        let peers = mesh::Peers::parse(&settings)?;
        let mut waiting = keep_fixed(&mut settings, &context.settings);
        let sources = admission::Sources::load(&settings)?;
        admission::check_stays_private(context, &sources, &settings)?;
        let policy = metering::Policy::parse(&settings)?;
        // It checks and applies in one step, so nothing that can fail may follow it.
        context.identity.reload_certificate()?;

        admission::replace(context, sources);
        context.allocator.reload(&settings);
        context.metering.replace(policy);
        // New peers would refuse the key that is in use.
        if !waiting.contains(&"mesh_key") {
            context.mesh.set_peers(peers);
        } else if settings.mesh_with != context.settings.mesh_with {
            waiting.push("mesh_with");
        }
        Ok(waiting)
    }
}

/// Puts back what only a restart can change, so that the rest is checked against what runs, and names it.
fn keep_fixed(wanted: &mut Settings, running: &Settings) -> Vec<&'static str> {
    let mut changed = Vec::new();
    macro_rules! keep {
        ($($field:ident),+) => { $(keep!($field as stringify!($field));)+ };
        ($field:ident as $name:expr) => {
            if std::mem::replace(&mut wanted.$field, Clone::clone(&running.$field)) != running.$field {
                changed.push($name);
            }
        };
    }
    keep!(hostname, derp, tls, stun, peer_relay, advertise, admin, admin_token, state_dir, mesh_key);
    keep!(key_file as "derper_key_file");
    keep!(http, shards, io, ktls, pin_cpus, tcp_congestion, udp_buffer, memory_limit, proxy_header);
    changed.extend(
        wanted.site.changes_from(&running.site).chain(wanted.timeouts.changes_from(running.timeouts)),
    );
    keep!(wireguard);
    keep!(trusted_proxies as "trusted_proxy");
    #[cfg(feature = "tailnet")]
    keep!(tailnets as "tailnet");
    changed
}
