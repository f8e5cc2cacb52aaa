use std::net::SocketAddr;

use relayd_common::limits::udp::MAX_ADVERTISED;

use super::host_and_port::{HostAndPort, split};
use super::settings::Settings;
use crate::Error;
use crate::api::invalid;

pub(crate) struct PeerRelayOptions {
    pub listen: SocketAddr,
    /// If it is empty the relay finds its addresses by itself.
    pub advertise: Vec<HostAndPort>,
}

impl PeerRelayOptions {
    pub(super) fn parse(settings: &Settings) -> Result<Option<Self>, Error> {
        let Some(listen) = settings.peer_relay else { return Ok(None) };
        let entries = settings.advertise.len();
        if entries > MAX_ADVERTISED {
            return Err(invalid(format!("advertise has {entries} entries; keep at most {MAX_ADVERTISED}")));
        }
        let advertise =
            settings.advertise.iter().map(|entry| parse_advertised(entry)).collect::<Result<_, _>>()?;
        Ok(Some(Self { listen, advertise }))
    }
}

pub(crate) fn parse_advertised(entry: &str) -> Result<HostAndPort, Error> {
    split(entry).map_err(|cause| {
        let fix = "give the HOST:PORT that clients send to, such as 203.0.113.7:7777 or [2001:db8::7]:7777";
        invalid(format!("cannot advertise {entry:?}: {cause}; {fix}"))
    })
}
