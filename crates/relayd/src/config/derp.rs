use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::limits::wakeups::BATCH_DELAY;

use super::settings::Settings;
use super::timeouts::Timeouts;
use crate::api::invalid;
use crate::{Error, Ktls, Tls};

pub(crate) struct DerpOptions {
    pub listen: Option<SocketAddr>,
    pub congestion: Option<String>,
    pub timeouts: Timeouts,
    pub ktls: Ktls,
    pub batch_delay: Duration,
}

impl DerpOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        if settings.ktls == Ktls::On && (settings.derp.is_none() || settings.tls == Tls::Off) {
            return Err(invalid(
                "ktls is on, but DERP or its TLS is off: turn those on, or set ktls to auto or off",
            ));
        }
        let batch_delay = settings.batch_delay.unwrap_or(BATCH_DELAY);
        if batch_delay > BATCH_DELAY {
            return Err(invalid(format!(
                "batch-delay is {batch_delay:?}: give at most {BATCH_DELAY:?}, or 0 for none"
            )));
        }
        Ok(Self {
            batch_delay,
            listen: settings.derp,
            congestion: settings.tcp_congestion.clone(),
            timeouts: Timeouts::parse(settings)?,
            ktls: settings.ktls,
        })
    }
}
