//! How long a silent or stuck DERP client is kept.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use relayd_common::limits::derp::{TCP_KEEPALIVE_INTERVAL, WRITE_STALL};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use crate::{Builder, Error, ErrorKind};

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

impl Builder {
    /// How long a DERP connection may be idle before the kernel probes it. The default is zero, for never,
    /// since DERP sends a keep-alive of its own every minute.
    pub fn tcp_keepalive(mut self, idle: Duration) -> Self {
        self.0.timeouts.keepalive = idle;
        self
    }

    /// How long bytes may go unacknowledged before the kernel closes a DERP connection. The default is
    /// zero, for the system's own limit.
    pub fn tcp_user_timeout(mut self, limit: Duration) -> Self {
        self.0.timeouts.user = limit;
        self
    }

    /// How long a DERP client may accept no bytes before it is closed, to within a second. The default is a
    /// minute, which mesh peers always get, and zero is for ever.
    pub fn tcp_write_timeout(mut self, limit: Duration) -> Self {
        self.0.timeouts.write = limit;
        self
    }
}

impl Timeouts {
    /// Asks the kernel, on a socket that has no port.
    pub fn check(self) -> Result<(), Error> {
        Socket::new(Domain::IPV4, Type::STREAM, None).map_or(Ok(()), |socket| self.apply(&socket))
    }

    /// Sockets that a listener accepts inherit the options.
    pub fn apply(self, listener: &impl AsFd) -> Result<(), Error> {
        let socket = SockRef::from(listener);
        let refused = |name: &str, most: &str, cause: io::Error| {
            Error::new(
                ErrorKind::Invalid,
                format!("the kernel refuses this {name} ({cause}); give at most {most}"),
            )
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

    /// The names of the builder methods in which the two differ.
    pub fn changes_from(self, other: Self) -> impl Iterator<Item = &'static str> {
        let changed = [self.keepalive != other.keepalive, self.user != other.user, self.write != other.write];
        let names = ["tcp_keepalive", "tcp_user_timeout", "tcp_write_timeout"];
        changed.into_iter().zip(names).filter_map(|(changed, name)| changed.then_some(name))
    }

    /// Whether a write that has made no progress for `waited` ends its connection.
    pub fn is_stalled(self, waited: Duration, in_mesh: bool) -> bool {
        let limit = if in_mesh { WRITE_STALL } else { self.write };
        !limit.is_zero() && waited > limit
    }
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
