use std::net::SocketAddr;

use super::settings::Settings;
use crate::Error;
use crate::api::invalid;

#[derive(Clone)]
pub(crate) struct AdminOptions {
    pub listen: SocketAddr,
    pub token: Option<String>,
}

impl AdminOptions {
    /// Refuses settings that would make the listener impossible to use.
    pub(super) fn parse(settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(listen) = settings.admin else { return Ok(None) };
        match settings.admin_token.as_deref() {
            Some(token) if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err(invalid(
                    "the admin token must be one word of printable ASCII; make one with openssl rand -hex 32",
                ))
            }
            _ => Ok(Some(Self { listen, token: settings.admin_token.clone() })),
        }
    }
}
