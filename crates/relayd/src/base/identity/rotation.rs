//! Replaces a self-signed certificate with no outage.
//!
//! A client that meets a wrong pin tries no other node. So the next certificate has a server name of its own, which
//! the new map entry makes clients ask for, and both are served until the old entry is gone.

use std::sync::Arc;
use std::time::Duration;

use super::certificate::Certificate;
use super::tls::Resolver;
use super::{generate, self_signed};
use crate::Error;
use crate::api::{Host, invalid};
use crate::base::state_dir::StateDir;

/// Between two looks for a self-signed certificate's rotation.
const ROTATION_POLL: Duration = Duration::from_secs(2);

fn next_file(host: Option<&Host>) -> String {
    format!("next.{}", self_signed::file_name(host))
}

pub(super) fn load_next(state: &StateDir, host: Option<&Host>) -> Result<Option<Certificate>, Error> {
    let file = next_file(host);
    let parse = |pem: String| {
        Certificate::from_pem(&pem, &pem).map_err(|cause| state.damaged(&file, cause, "no rotation"))
    };
    state.read(&file)?.map(parse).transpose()
}

pub(crate) fn begin(state: &StateDir, host: Option<&Host>, server_name: Option<&str>) -> Result<(), Error> {
    let current = self_signed::load(Some(state), host)?;
    let made_up = format!("r{:08x}.relayd.invalid", rand::random::<u32>());
    let name = match Host::parse(server_name.unwrap_or(&made_up))? {
        Host::Name(name)
            if current.server_name.clone().or(host.map(Host::to_string)).as_ref() != Some(&name) =>
        {
            name
        }
        _ => {
            return Err(invalid("the server name must be a DNS name, and another than the DERP map has now"));
        }
    };
    if let Some(begun) = load_next(state, host)?.and_then(|next| next.server_name)
        && server_name.is_some()
        && begun != name
    {
        return Err(invalid(format!("a rotation to {begun} is under way; finish that first")));
    }
    state.read_or_create(&next_file(host), || generate::leaf_as(&name, self_signed::names(host))).map(drop)
}

pub(crate) fn finish(state: &StateDir, host: Option<&Host>) -> Result<(), Error> {
    load_next(state, host)?.ok_or_else(|| invalid("no rotation is under way; begin one first"))?;
    let file = self_signed::file_name(host);
    state.promote(&next_file(host), &file, &format!("previous.{file}"))
}

/// The self-signed certificates of a running relay.
#[derive(Clone)]
pub(super) struct Stored {
    pub resolver: Arc<Resolver>,
    pub state: StateDir,
    pub host: Option<Host>,
}

impl Stored {
    /// Takes up what [`begin`] and [`finish`] have done. The next one is read first, so that a finish in between loses neither.
    pub fn refresh(&self) -> Result<(), Error> {
        let next = load_next(&self.state, self.host.as_ref())?;
        // Any other change of the files waits for a restart, since it would change the pin with no warning.
        let current = self_signed::load(Some(&self.state), self.host.as_ref()).ok();
        if let Some(current) = current.filter(|it| it.server_name.is_some() && it.pin != self.resolver.pin())
        {
            self.resolver.replace(current);
        }
        self.resolver.offer_next(next);
        Ok(())
    }

    pub async fn watch(&self) {
        loop {
            tokio::time::sleep(ROTATION_POLL).await;
            let stored = self.clone();
            if let Ok(outcome) = tokio::task::spawn_blocking(move || stored.refresh()).await {
                *self.resolver.renewal_error.lock() = outcome.err().map(|error| error.to_string());
            }
        }
    }
}
