use std::net::IpAddr;

use ipnet::IpNet;

use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, ProxyHeader};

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
