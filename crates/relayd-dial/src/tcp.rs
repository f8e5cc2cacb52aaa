//! Name lookups and TCP connections whose errors tell a shortage on this host from a server that is down.

use std::fmt::Display;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::limits::dial::STEP;
use relayd_common::shortage::{self, is_shortage};
use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::{Error, Step};

/// How long one of a name's addresses is tried while another is waiting.
const ADDRESS_ATTEMPT: Duration = Duration::from_secs(2);

/// How long a name may take to resolve when an address of it is known.
const LOOKUP: Duration = Duration::from_secs(1);

pub(crate) async fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, Error> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let target = (host.to_owned(), port);
    let lookup = async {
        match spawn_blocking(move || shortage::watch(|| target.to_socket_addrs())).await {
            Ok(Ok(addresses)) => Ok(addresses.collect()),
            Ok(Err((error, false))) => Err(unresolved(host, error)),
            Ok(Err((error, true))) => Err(Step::Resolve.shortage(format_args!("{host:?}: {error}"))),
            Err(error) => Err(Step::Resolve.shortage(error)),
        }
    };
    Step::Resolve.bounded(lookup).await
}

fn unresolved(host: &str, cause: impl Display) -> Error {
    Step::Resolve.failed(format_args!("{host:?}: {cause}"), "Check the name and its DNS records.")
}

/// Looks the host up and tries its addresses in turn.
pub async fn connect_tcp(host: &str, port: u16) -> Result<TcpStream, Error> {
    connect_to(host, &resolve(host, port).await?).await
}

/// The address at which a host last answered. Where the connection carries DNS, that is down whenever it must be dialled again.
#[derive(Clone, Default)]
pub(crate) struct KnownAddress(Arc<Mutex<[Option<SocketAddr>; 2]>>);

impl KnownAddress {
    pub fn get(&self) -> Option<SocketAddr> {
        self.0.lock()[0]
    }

    /// This host's own, on that connection.
    pub fn source(&self) -> Option<IpAddr> {
        self.0.lock()[1].map(|address| address.ip())
    }

    pub fn set(&self, address: SocketAddr) {
        *self.0.lock() = [Some(address), None];
    }

    /// As [`connect_tcp`], with this address if the lookup fails or is slow.
    pub async fn connect(&self, host: &str, port: u16) -> Result<TcpStream, Error> {
        let addresses = match self.get() {
            None => resolve(host, port).await?,
            Some(known) => {
                timeout(LOOKUP, resolve(host, port)).await.ok().and_then(Result::ok).unwrap_or(vec![known])
            }
        };
        let stream = connect_to(host, &addresses).await?;
        *self.0.lock() = [stream.peer_addr().ok(), stream.local_addr().ok()];
        Ok(stream)
    }
}

async fn connect_to(host: &str, addresses: &[SocketAddr]) -> Result<TcpStream, Error> {
    let attempts = async {
        let mut failure = unresolved(host, "it has no address");
        for (tried, address) in addresses.iter().enumerate() {
            let limit = if tried + 1 < addresses.len() { ADDRESS_ATTEMPT } else { STEP };
            let attempt = timeout(limit, TcpStream::connect(address)).await.map_err(io::Error::from);
            match attempt.flatten().and_then(|stream| stream.set_nodelay(true).map(|()| stream)) {
                Ok(stream) => return Ok(stream),
                Err(error) if is_shortage(&error) || lacks_local_port(&error, address) => {
                    failure = Step::Connect.shortage(format_args!("{address}: {error}"));
                }
                // Keep the shortage: the server may be up at the address that could not be tried.
                Err(_) if matches!(failure, Error::Shortage { .. }) => {}
                Err(error) => {
                    let fix = "Check that the server runs on this port and that the firewall lets TCP in.";
                    failure = Step::Connect.failed(format_args!("{address}: {error}"), fix);
                }
            }
        }
        Err(failure)
    };
    Step::Connect.bounded(attempts).await
}

/// `EADDRNOTAVAIL` means either no free port or no source address of that family. Only in the second case is there no route.
fn lacks_local_port(error: &io::Error, address: &SocketAddr) -> bool {
    let has_source = || match source_address(*address) {
        Ok(_) => true,
        Err(error) => is_shortage(&error) || error.kind() == io::ErrorKind::AddrInUse,
    };
    matches!(error.kind(), io::ErrorKind::AddrNotAvailable | io::ErrorKind::AddrInUse) && has_source()
}

/// The address from which this host would now send to `to`. Connecting a UDP socket sends nothing.
pub fn source_address(to: SocketAddr) -> io::Result<IpAddr> {
    let any: IpAddr = if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0))?;
    socket.connect(to)?;
    socket.local_addr().map(|address| address.ip())
}
