//! The options of the DERP listener: its timeouts, its proxies, and its entry in the DERP map.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::time::Duration;

use ipnet::IpNet;
use relayd_common::limits::derp::WRITE_STALL;
use relayd_common::limits::wakeups::BATCH_DELAY;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::settings::Settings;
use crate::api::{Host, MapOptions, invalid};
use crate::{Addresses, DerpMap, Error, ErrorKind, Ktls, ProxyHeader, Tls};

/// Between TCP's keep-alive probes, where they are switched on.
const TCP_KEEPALIVE_INTERVAL: Duration = Duration::from_secs(15);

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

// How long a silent or stuck DERP client is kept.

/// Zero switches one off.
#[derive(Clone, Copy)]
pub(crate) struct Timeouts {
    keepalive: Duration,
    user: Duration,
    write: Duration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self { keepalive: Duration::ZERO, user: Duration::ZERO, write: WRITE_STALL }
    }
}

impl Timeouts {
    /// Asks the kernel, on a socket that has no port.
    pub(super) fn parse(settings: &Settings) -> Result<Self, Error> {
        let write = settings.tcp_write_timeout.unwrap_or(Self::default().write);
        let timeouts = Self { keepalive: settings.tcp_keepalive, user: settings.tcp_user_timeout, write };
        Socket::new(Domain::IPV4, Type::STREAM, None).map_or(Ok(()), |socket| timeouts.apply(&socket))?;
        Ok(timeouts)
    }

    /// Sockets that a listener accepts inherit the options.
    pub fn apply(self, listener: &impl AsFd) -> Result<(), Error> {
        let socket = SockRef::from(listener);
        let refused = |name: &str, most: &str, cause: io::Error| {
            Error::new(
                ErrorKind::Invalid,
                format!("the kernel refuses this {name} ({cause}); give at most {most}"),
            )
            .because(cause)
        };
        if !self.keepalive.is_zero() {
            let idle = self.keepalive.max(Duration::from_secs(1));
            let probes = TcpKeepalive::new().with_time(idle).with_interval(TCP_KEEPALIVE_INTERVAL);
            socket.set_tcp_keepalive(&probes).map_err(|cause| refused("TCP keep-alive time", "9h", cause))?;
        }
        if !self.user.is_zero() {
            let set = socket.set_tcp_user_timeout(Some(self.user));
            set.map_err(|cause| refused("TCP user timeout", "596h", cause))?;
        }
        Ok(())
    }

    /// Whether a write that has made no progress for `waited` ends its connection.
    pub fn is_stalled(self, waited: Duration, in_mesh: bool) -> bool {
        let limit = if in_mesh { WRITE_STALL } else { self.write };
        !limit.is_zero() && waited > limit
    }
}

#[derive(Clone)]
pub(crate) struct ProxyOptions {
    pub ranges: Vec<IpNet>,
    /// Some exactly if there are ranges.
    pub header: Option<ProxyHeader>,
}

impl ProxyOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        let parse = |text: &String| {
            parse_range(text.trim()).ok_or_else(|| {
                invalid(format!("trusted-proxy {text:?} is not an IP address or a range such as 10.0.0.0/8"))
            })
        };
        let ranges: Vec<_> = settings.trusted_proxies.iter().map(parse).collect::<Result<_, _>>()?;
        match (ranges.is_empty(), settings.proxy_header) {
            (false, None) => Err(invalid(
                "trusted-proxy needs proxy-header, which says how the proxy names the client: proxy-protocol, \
                 x-forwarded-for, x-real-ip or forwarded",
            )),
            (true, Some(_)) => Err(invalid(
                "proxy-header needs trusted-proxy, the address or range that the proxy connects from",
            )),
            (_, header) => Ok(Self { ranges, header }),
        }
    }
}

pub(super) fn parse_range(text: &str) -> Option<IpNet> {
    let range = text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from))?;
    let address = range.addr().to_canonical();
    // A range of IPv4-mapped addresses has 96 more bits than its IPv4 form.
    let mapping_bits = range.max_prefix_len() - IpNet::from(address).max_prefix_len();
    IpNet::new(address, range.prefix_len().checked_sub(mapping_bits)?).ok()
}

pub(super) fn parse(settings: &Settings) -> Result<MapOptions, Error> {
    // Clients put the ID where a port number goes.
    if let Some(id) = settings.region_id.filter(|&id| id == 0 || id > u16::MAX.into()) {
        return Err(invalid(format!("region-id is {id}; give 1 to 65535, and for Tailscale 900 to 999")));
    }
    for (option, text) in [("region-code", &settings.region_code), ("region-name", &settings.region_name)] {
        if text.as_ref().is_some_and(|text| text.trim().is_empty() || text.contains(char::is_control)) {
            return Err(invalid(format!("{option} must be one line of text")));
        }
    }
    if [settings.public_derp_port, settings.public_stun_port].contains(&Some(0)) {
        return Err(invalid("a public port is 0; give the port that clients dial, or leave it out"));
    }
    let ips: Vec<_> = settings.public_ips.iter().map(|ip| ip.to_canonical()).collect();
    let mut by_family = [None; 2];
    let of_hostname = settings.hostname.as_deref().and_then(|name| name.parse().ok());
    for ip in ips.iter().copied().chain(of_hostname).map(|ip| ip.to_canonical()) {
        if ips.contains(&ip) && Host::parse(&ip.to_string()).is_err() {
            return Err(invalid(format!("clients cannot dial the public-ip {ip}")));
        }
        if let Some(other) = by_family[usize::from(ip.is_ipv4())].replace(ip).filter(|&other| other != ip) {
            return Err(invalid(format!("a DERP map has one address of each family; keep {other} or {ip}")));
        }
    }
    Ok(MapOptions {
        region: settings.region_id,
        code: settings.region_code.clone(),
        name: settings.region_name.clone(),
        ips,
        derp_port: settings.public_derp_port,
        stun_port: settings.public_stun_port,
    })
}

/// The relay's entry, still without its pin.
pub(crate) fn derp_map(settings: &Settings, bound: Addresses) -> Result<DerpMap, Error> {
    let host = settings.hostname.as_deref().map(|name| Host::parse_for(name, &settings.tls)).transpose()?;
    DerpMap::new(host, settings.tls == Tls::Off, bound.derp, bound.stun, &parse(settings)?)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn accepted_sockets_inherit_the_timeouts() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        Timeouts { keepalive: 600 * SECOND, user: 15 * SECOND, write: SECOND }.apply(&listener).unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let accepted = socket2::Socket::from(listener.accept().unwrap().0);
        assert!(accepted.keepalive().unwrap());
        assert_eq!(accepted.tcp_keepalive_time().unwrap(), 600 * SECOND);
        assert_eq!(accepted.tcp_user_timeout().unwrap(), Some(15 * SECOND));
        let too_long = Timeouts { keepalive: 40_000 * SECOND, ..Timeouts::default() };
        assert!(too_long.apply(&listener).unwrap_err().to_string().contains("at most 9h"));
    }

    #[test]
    fn the_write_timeout_spares_mesh_peers_and_zero_is_for_ever() {
        let [short, off] =
            [2 * SECOND, Duration::ZERO].map(|write| Timeouts { write, ..Timeouts::default() });
        assert!(short.is_stalled(3 * SECOND, false) && !short.is_stalled(3 * SECOND, true));
        assert!(!off.is_stalled(9999 * SECOND, false) && off.is_stalled(9999 * SECOND, true));
    }
}
