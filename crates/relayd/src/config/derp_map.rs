use super::settings::Settings;
use crate::api::{Host, MapOptions, invalid};
use crate::{Addresses, DerpMap, Error, Tls};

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
        Host::parse(&ip.to_string())
            .map_err(|_| invalid(format!("clients cannot dial the public-ip {ip}")))?;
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
    let host = settings.hostname.as_deref().map(Host::parse).transpose()?;
    DerpMap::new(host, settings.tls == Tls::Off, bound.derp, bound.stun, &parse(settings)?)
}
