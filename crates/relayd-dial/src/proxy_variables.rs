//! `HTTPS_PROXY` and `NO_PROXY`, as Go's `httpproxy.Config.ProxyFunc` reads them.

use std::net::IpAddr;

use ipnet::IpNet;

/// `HTTPS_PROXY` as it is written, unless the server is on loopback or `NO_PROXY` names it. DERP takes that one whatever its scheme.
pub fn https_proxy_for(host: &str, port: u16) -> Option<String> {
    let read = |name| in_either_case(name, |name| std::env::var(name).ok());
    let no_proxy = read("NO_PROXY").unwrap_or_default().to_lowercase();
    read("HTTPS_PROXY").filter(|_| !is_exempt(&no_proxy, &host.to_lowercase(), port))
}

pub(crate) fn in_either_case(name: &str, lookup: impl Fn(&str) -> Option<String>) -> Option<String> {
    [name, &name.to_lowercase()].into_iter().filter_map(lookup).find(|value| !value.is_empty())
}

pub(crate) fn is_exempt(no_proxy: &str, host: &str, port: u16) -> bool {
    let is_loopback =
        host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback());
    is_loopback || no_proxy.split(',').any(|entry| exempts(entry.trim(), host, port))
}

/// Whether one entry of `NO_PROXY` matches.
fn exempts(entry: &str, host: &str, port: u16) -> bool {
    if entry == "*" {
        return true;
    }
    let ip = host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse().or_else(|_| entry.parse::<IpAddr>().map(IpNet::from)) {
        return ip.is_some_and(|ip| network.contains(&ip));
    }
    let name = match entry.rsplit_once(':') {
        Some((name, listed)) if listed.parse() == Ok(port) => name,
        Some(_) => return false,
        None => entry,
    };
    if ip.is_some() {
        return name.trim_matches(['[', ']']).parse().ok() == ip;
    }
    match name.strip_prefix("*.").or_else(|| name.strip_prefix('.')) {
        Some(parent) => host.ends_with(&format!(".{parent}")),
        None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
    }
}
