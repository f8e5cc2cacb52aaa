use std::net::SocketAddr;

/// A place to send datagrams to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostAndPort {
    /// A DNS name, or an IP address without brackets.
    pub host: String,
    pub port: u16,
}

/// Asks no DNS. The error is the cause, for a longer message.
pub(super) fn split(text: &str) -> Result<HostAndPort, &'static str> {
    let (host, port) = text.trim().rsplit_once(':').ok_or("it has no port")?;
    let port = port.parse().ok().filter(|&port| port != 0).ok_or("it has no port from 1 to 65535")?;
    match text.trim().parse::<SocketAddr>() {
        Ok(address) if address.ip().to_canonical().is_unspecified() => Err("nothing can be sent there"),
        Ok(address) => Ok(HostAndPort { host: address.ip().to_string(), port }),
        Err(_) if is_dns_name(host) => Ok(HostAndPort { host: host.to_owned(), port }),
        Err(_) => Err("its host is neither a DNS name nor an IP address"),
    }
}

/// A last label of digits is a mistyped IPv4 address.
fn is_dns_name(host: &str) -> bool {
    let host = host.strip_suffix('.').unwrap_or(host);
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c))
    };
    let is_number = |label: &str| label.bytes().all(|c| c.is_ascii_digit());
    host.len() <= 253 && host.split('.').all(is_label) && !host.rsplit('.').next().is_some_and(is_number)
}
