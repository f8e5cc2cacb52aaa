//! Names a port that two services want, which a failed bind would blame on another program.

use std::net::SocketAddr;

use crate::base::listen::tcp_ports;
use crate::config::Config;
use crate::dataplane::UdpServices;
use crate::{Error, ErrorKind};

pub(crate) fn check_ports(config: &Config) -> Result<(), Error> {
    check_each("UDP", UdpServices::ports(config).into_iter())?;
    check_each("TCP", tcp_ports(config).into_iter())
}

fn check_each(
    protocol: &str,
    wanted: impl Iterator<Item = (&'static str, Option<SocketAddr>)>,
) -> Result<(), Error> {
    let all: Vec<_> = wanted.filter_map(|(service, address)| Some((service, address?))).collect();
    for (place, (service, address)) in all.iter().enumerate().filter(|(_, (_, address))| address.port() != 0)
    {
        if let Some((rival, _)) = all[..place].iter().find(|(_, other)| overlap(address, other)) {
            let port = address.port();
            let problem = format!(
                "{protocol} port {port} is used twice, by {rival} and by {service}: give one another port"
            );
            return Err(Error::new(ErrorKind::Invalid, problem));
        }
    }
    Ok(())
}

fn overlap(a: &SocketAddr, b: &SocketAddr) -> bool {
    let covers = |wide: &SocketAddr, other: &SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || other.is_ipv4())
    };
    a.port() == b.port() && (a == b || covers(a, b) || covers(b, a))
}
