//! DNS, TCP, the certificate and the upgrade.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use relayd_common::limits::dial::STEP;
use relayd_common::limits::operator::CERTIFICATE_OVERDUE;
use relayd_dial::{Dialer, Error, Leaf, ServerUrl, Transport, Trust, connect_tcp, upgrade};
use relayd_wire::finding::Severity;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, timeout};

use super::report::Report;

/// How long the doctor waits for a packet over DERP.
pub(super) const DOCTOR_WAIT: Duration = Duration::from_secs(3);
/// Advertised addresses that the doctor tries.
pub(super) const DOCTOR_ADDRESSES: usize = 8;

pub struct Target {
    pub url: ServerUrl,
    pub trust: Trust,
    /// Whether it is the relay on this host.
    pub is_local: bool,
    /// That relay's own socket, and whether it speaks TLS, for when the URL does not lead there.
    pub listener: Option<(SocketAddr, bool)>,
}

impl Target {
    pub fn route_to_listener(&self) -> Option<Approach> {
        let (address, tls) = self.listener?;
        Approach::new(Some(address), &ServerUrl { tls, ..self.url.clone() }, &self.trust).ok()
    }
}

/// A way by which the server has answered.
pub struct Approach {
    /// `None` through a proxy.
    pub address: Option<SocketAddr>,
    url: ServerUrl,
    dialer: Dialer,
}

impl Approach {
    fn new(address: Option<SocketAddr>, url: &ServerUrl, trust: &Trust) -> Result<Self, Error> {
        let dialer = Dialer::new(url.clone(), trust)?;
        Ok(Self {
            address,
            url: url.clone(),
            dialer: if address.is_some() { dialer } else { dialer.through_environment() },
        })
    }

    async fn secure(&self) -> Result<Transport, Error> {
        let stream = match self.address {
            Some(address) => connect_tcp(&address.ip().to_string(), address.port()).await?,
            None => self.dialer.connect().await?,
        };
        self.dialer.secure(stream).await
    }

    /// A stream that is ready for a login, and what has been read from it.
    pub async fn open(&self) -> Result<(Transport, Vec<u8>), Error> {
        let mut stream = self.secure().await?;
        let early = upgrade(&mut stream, &self.url).await?;
        Ok((stream, early))
    }
}

pub async fn find_route(report: &mut Report, target: &Target) -> Option<Approach> {
    let by_variables = report.unless_failed("proxy", Approach::new(None, &target.url, &Trust::Anything))?;
    let way = match by_variables.dialer.proxy() {
        Some(proxy) => {
            report.skip("DNS", format!("HTTPS_PROXY names {proxy}, which looks the name up"));
            let connected = report.unless_failed("TCP", by_variables.dialer.connect().await);
            connected
                .inspect(|_| report.pass("TCP", format!("{proxy} connects to {}", target.url)))
                .map(|_| None)
        }
        None => {
            let addresses = resolve(report, &target.url).await;
            connect(report, &addresses, target.is_local).await.map(Some)
        }
    };
    let (address, url) = match (way, target.listener) {
        (Some(address), _) => (address, target.url.clone()),
        (None, Some((listener, tls))) => {
            (Some(connect(report, &[listener], false).await?), ServerUrl { tls, ..target.url.clone() })
        }
        (None, None) => {
            report.skip("DERP", "the steps above found no way to it");
            return None;
        }
    };
    let (route, mut stream) = check_certificate(report, address, &url, target).await?;
    report.unless_failed("upgrade", upgrade(&mut stream, &url).await)?;
    report.pass("upgrade", format!("{url}/derp switches to DERP"));
    Some(route)
}

async fn resolve(report: &mut Report, ServerUrl { host, port, .. }: &ServerUrl) -> Vec<SocketAddr> {
    if let Ok(ip) = host.parse::<IpAddr>() {
        report.skip("DNS", format!("{ip} is an address"));
        return vec![(ip, *port).into()];
    }
    let found =
        timeout(STEP, lookup_host((host.as_str(), *port))).await.map_err(std::io::Error::from).flatten();
    let found = found.map_err(|cause| format!("{host}: {cause}. Check the name and its A and AAAA records."));
    let addresses: Vec<_> =
        report.unless_failed("DNS", found).into_iter().flatten().take(DOCTOR_ADDRESSES).collect();
    if !addresses.is_empty() {
        let ips: Vec<_> = addresses.iter().map(|address| address.ip().to_string()).collect();
        report.pass("DNS", format!("{host} is {}", ips.join(", ")));
    }
    addresses
}

/// Tries every address, since clients may pick any, and returns the first that answers.
async fn connect(report: &mut Report, addresses: &[SocketAddr], from_inside: bool) -> Option<SocketAddr> {
    let mut attempts = Vec::new();
    for &address in addresses {
        let start = Instant::now();
        let attempt = timeout(DOCTOR_WAIT, TcpStream::connect(address)).await.map_err(std::io::Error::from);
        attempts.push((address, attempt.flatten().map(|_| start.elapsed())));
    }
    let working = attempts.iter().find(|(_, attempt)| attempt.is_ok()).map(|&(address, _)| address);
    let is_elsewhere = |address: &SocketAddr| std::net::UdpSocket::bind((address.ip(), 0)).is_err();
    let (outcome, doubt) = match (working, from_inside && addresses.iter().all(is_elsewhere)) {
        (None, false) => (Severity::Fail, ""),
        (Some(_), _) => (Severity::Warn, " This host may also lack a route to it."),
        (None, true) => {
            (Severity::Warn, " Behind NAT a host may not reach its own public address: test from another.")
        }
    };
    let fix = "Check that the server, or its proxy, listens on this port and that the firewall lets TCP in.";
    for (address, attempt) in attempts {
        match attempt {
            Ok(time) => report.pass_port("TCP", format!("{address} answers in {time:.1?}")),
            Err(cause) => report.note(outcome, "TCP", format!("{address}: {cause}. {fix}{doubt}")),
        }
    }
    working
}

async fn check_certificate(
    report: &mut Report,
    address: Option<SocketAddr>,
    url: &ServerUrl,
    Target { trust, is_local, .. }: &Target,
) -> Option<(Approach, Transport)> {
    let error = match handshake(address, url, trust).await {
        Ok((route, stream)) => {
            describe(report, Leaf::of(&stream), trust);
            return Some((route, stream));
        }
        Err(error) => error,
    };
    // For a remote server with no --pin or --ca-file, a self-signed certificate may be the intended one.
    let may_be_pinned = !is_local && *trust == Trust::Roots { ca_file: None };
    let shown =
        handshake(address, url, &Trust::Anything).await.ok().and_then(|(_, stream)| Leaf::of(&stream));
    let pin = shown.filter(|leaf| leaf.is_self_signed && may_be_pinned).map(|leaf| leaf.pin);
    let Some(pin) = pin else { return report.unless_failed("certificate", Err(error)) };
    let pinned = report.unless_failed("certificate", handshake(address, url, &Trust::Pin(pin)).await)?;
    let fix = "Give the entry's pin as --pin to check that.";
    report
        .warn("certificate", format!("self-signed, so clients need CertName {pin} in their DERP map. {fix}"));
    Some(pinned)
}

async fn handshake(
    address: Option<SocketAddr>,
    url: &ServerUrl,
    trust: &Trust,
) -> Result<(Approach, Transport), Error> {
    let route = Approach::new(address, url, trust)?;
    let stream = route.secure().await?;
    Ok((route, stream))
}

fn describe(report: &mut Report, leaf: Option<Leaf>, trust: &Trust) {
    let Some(Leaf { pin, days_left, life_left, .. }) = leaf else {
        return report
            .skip("certificate", "plain HTTP; stock clients need a proxy that ends TLS in front of it");
    };
    let how = if matches!(trust, Trust::Pin(_)) { format!("matches {pin}") } else { "trusted".into() };
    if life_left < CERTIFICATE_OVERDUE {
        let fix = "Renew it; with ACME the relay's log says why that fails.";
        report.warn("certificate", format!("{how}, but only {days_left:.1} days are left. {fix}"));
    } else {
        report.pass("certificate", format!("{how}, {days_left:.0} days left"));
    }
}
