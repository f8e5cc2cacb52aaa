//! An abstract Unix socket at which the daemon answers those who could send it a signal: root, and its own user.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::time::Duration;

use nix::unistd::geteuid;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::sleep;

/// The pause after this host was short of descriptors.
const RETRY: Duration = Duration::from_secs(1);

/// Anyone can take an abstract name, so who answers is not known yet.
pub fn knock(name: &str) -> io::Result<net::UnixStream> {
    net::UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
}

#[derive(Default)]
pub struct Door(Option<UnixListener>);

impl Door {
    pub fn open(name: &str) -> io::Result<Self> {
        let listener = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
        listener.set_nonblocking(true)?;
        Ok(Self(Some(UnixListener::from_std(listener)?)))
    }

    /// Connecting is the request.
    pub async fn next(&self) -> UnixStream {
        let Some(listener) = &self.0 else { return std::future::pending().await };
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(RETRY).await;
                continue;
            };
            // Another container on the host's network may have the same user, and then has no process ID here.
            if stream
                .peer_cred()
                .is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()) && peer.pid() > Some(0))
            {
                return stream;
            }
        }
    }
}
