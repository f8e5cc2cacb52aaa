use std::net::SocketAddr;
use std::sync::Arc;

use relayd_derp::Close;
use relayd_runtime::Driver;

use crate::builder::Settings;
use crate::context::Context;
use crate::start::Running;
use crate::{Builder, DerpMap, DiscoKey, Endpoint, Error, Events, Io, NodeKey, Sessions, Stats};

/// The addresses that a relay has bound. A service that is off has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Addresses {
    /// DERP, on TCP.
    pub derp: Option<SocketAddr>,
    /// The plain-HTTP listener, on TCP.
    pub http: Option<SocketAddr>,
    /// STUN, on UDP.
    pub stun: Option<SocketAddr>,
    /// The peer relay, on UDP.
    pub peer_relay: Option<SocketAddr>,
    /// The admin listener, on TCP.
    pub admin: Option<SocketAddr>,
    /// The WireGuard hub, on UDP. Forwarded ports are in [`Sessions`].
    pub wireguard_hub: Option<SocketAddr>,
}

/// A running relay. Dropping it shuts it down, as [`Relay::shutdown`] does.
pub struct Relay {
    pub(crate) context: Arc<Context>,
    pub(crate) running: Running,
}

impl Relay {
    /// Begins to describe a relay.
    pub fn builder() -> Builder {
        Builder(Settings::default())
    }

    /// The addresses that it has bound.
    pub fn addresses(&self) -> Addresses {
        self.context.addresses
    }

    /// The DERP server's public key.
    pub fn key(&self) -> NodeKey {
        self.context.identity.key.node_key()
    }

    /// The driver in use. Never [`Io::Auto`].
    pub fn io(&self) -> Io {
        match self.context.driver {
            Driver::Uring => Io::Uring,
            Driver::Epoll => Io::Epoll,
        }
    }

    /// The entry that tells clients about this relay. Fails if it serves neither DERP nor STUN.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        DerpMap::new(&self.context.settings, self.context.addresses, &self.context.identity)
    }

    /// Counts since it started.
    pub fn stats(&self) -> Stats {
        Stats::gather(&self.context)
    }

    /// Who is using it now.
    pub fn sessions(&self) -> Sessions {
        Sessions::gather(&self.context)
    }

    /// Makes a peer-relay endpoint for two clients, or returns the one that they have.
    pub fn allocate(&self, a: DiscoKey, b: DiscoKey) -> Result<Endpoint, Error> {
        crate::udp::allocate(&self.context, [a, b], None)
    }

    /// Ends a key's traffic on every protocol, and says whether it had any.
    ///
    /// A login that is under way ends too. The client may log in again unless admission refuses it.
    pub fn disconnect(&self, key: NodeKey) -> bool {
        let account = self.context.table.find(&key);
        let connections = account.map(|account| account.expel(Close::Disconnected)).unwrap_or_default();
        connections.iter().for_each(|connection| self.context.derp.close(connection, Close::Disconnected));
        crate::udp::end_endpoints_of(&self.context, &key)
            | self.context.wireguard.disconnect(&key)
            | !connections.is_empty()
    }

    /// Ends once each of the relay's runtimes has taken a turn, so a watchdog can put a time limit on it. Works on
    /// any async runtime.
    pub async fn responsive(&self) {
        if let Some(front_door) = self.context.front_door.get() {
            let _ = front_door.spawn(async {}).await;
        }
        self.context.derp.ping().await;
    }

    /// Subscribes to what happens from now on.
    pub fn events(&self) -> Events {
        Events(self.context.events.subscribe())
    }

    /// Stops accepting, gives queued packets two seconds to leave, closes every socket and ends every
    /// thread. It blocks until then.
    pub fn shutdown(self) {}

    /// The same without blocking the caller's thread. Works on any async runtime.
    pub async fn shutdown_async(mut self) {
        self.running.stop().await;
    }
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Relay").field("addresses", &self.context.addresses).finish_non_exhaustive()
    }
}
