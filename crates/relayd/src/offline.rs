//! What a builder can do without opening a port.

use crate::api::invalid;
use crate::base::identity::{Identity, rotation};
use crate::base::state_dir::StateDir;
use crate::config::{IdentityOptions, Settings, StateOptions, derp_map};
use crate::start::Plan;
use crate::{Addresses, Builder, DerpMap, Error, Tls};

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

    /// The DERP map entry of a relay started with these settings. Opens no port and writes no file.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        let map =
            derp_map(&self.0, Addresses { derp: self.0.derp, stun: self.0.stun, ..Addresses::default() })?;
        if map.has_port_zero() {
            return Err(invalid(
                "port 0 is chosen anew at each start; set a fixed port, or ask the running relay",
            ));
        }
        Ok(map.pinned(Identity::stored_pin(&IdentityOptions::parse(&self.0)?, &StateOptions::of(&self.0))?))
    }

    /// Makes a second self-signed certificate, unless a rotation is under way, and returns the entry that pins it.
    ///
    /// Within seconds a running relay gives it to clients that ask for `server_name`, and the old one to all others.
    /// The default name is not in DNS, so the entry must have an address.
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
