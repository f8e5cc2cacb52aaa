//! How long a silent or stuck DERP client is kept.

use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use relayd_common::limits::derp::{TCP_KEEPALIVE_INTERVAL, WRITE_STALL};
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::settings::Settings;
use crate::{Error, ErrorKind};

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
