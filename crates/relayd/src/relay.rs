use std::sync::Arc;
use std::time::Duration;

use relayd_derp::Close;
use relayd_runtime::Driver;

use crate::config::{Settings, derp_map};
use crate::control::kick;
use crate::flow_store::Save;
use crate::report::Detail;
use crate::services::Services;
use crate::start::{self, Running};
use crate::{
    Addresses, Builder, DerpMap, DiscoKey, Endpoint, Error, Events, Io, MachineUsage, NodeKey, Problem,
    Sessions, Stats,
};

impl Builder {
    /// Binds every listener and starts serving. On an error nothing is left running.
    pub fn start(self) -> Result<Relay, Error> {
        start::start(self.0).map(|(services, running)| Relay { services, running })
    }
}

/// A running relay. Dropping it shuts it down, as [`Relay::shutdown`] does.
pub struct Relay {
    pub(crate) services: Arc<Services>,
    pub(crate) running: Running,
}

impl Relay {
    /// Begins to describe a relay.
    pub fn builder() -> Builder {
        Builder(Settings::default())
    }

    /// The addresses that it has bound.
    pub fn addresses(&self) -> Addresses {
        self.services.addresses
    }

    /// The DERP server's public key.
    pub fn key(&self) -> NodeKey {
        self.services.identity.key.node_key()
    }

    /// What the admin listener asks for: the token that was set, or else the one that the relay made. `None` if it is off.
    pub fn admin_token(&self) -> Option<String> {
        self.services.admin_token.get()
    }

    /// The driver in use. Never [`Io::Auto`].
    pub fn io(&self) -> Io {
        match self.services.core.driver {
            Driver::Uring => Io::Uring,
            Driver::Epoll => Io::Epoll,
        }
    }

    /// The entry that tells clients about this relay. Fails if it serves neither DERP nor STUN.
    pub fn derp_map(&self) -> Result<DerpMap, Error> {
        let map = derp_map(&self.services.applied.lock(), self.services.addresses)?;
        Ok(map.pinned(self.services.identity.pins().pop()))
    }

    /// Counts since it started.
    pub fn stats(&self) -> Stats {
        self.services.reporter.snapshot(Detail::Counts).stats
    }

    /// Who is using it now.
    pub fn sessions(&self) -> Sessions {
        self.services.reporter.snapshot(Detail::Sessions).sessions
    }

    /// What is wrong now, failures first.
    pub fn problems(&self) -> Vec<Problem> {
        self.services.monitor.look()
    }

    /// What each machine has sent in a month such as `2027-01`, or in this one. The heaviest is first. It may wait
    /// for the disk.
    pub fn usage(&self, month: Option<&str>) -> Result<Vec<MachineUsage>, Error> {
        self.services.udp.kernel.count();
        let rows = self.services.metering.usage(month)?.machines.into_iter();
        Ok(rows
            .map(|row| MachineUsage {
                tenant: row.tenant,
                machine: row.machine,
                key: row.key,
                bytes: row.bytes,
            })
            .collect())
    }

    /// Ends the traffic of the machines that `who` names, and keeps them out for `time`, also across restarts. A time
    /// of zero lets them back in. Returns the names of those that were here. It may wait for the disk.
    ///
    /// `who` is as for [`Limits::machines`](crate::Limits::machines).
    pub fn kick(&self, who: &str, time: Duration) -> Result<Vec<String>, Error> {
        kick::kick(&self.services.derp, &self.services.udp, who, time)
    }

    /// Makes a peer-relay endpoint for two clients, or returns the one that they have.
    pub fn allocate(&self, a: DiscoKey, b: DiscoKey) -> Result<Endpoint, Error> {
        self.services.udp.peer_relay.allocate([a, b], None)
    }

    /// Ends a key's traffic on every protocol, and says whether it had any.
    ///
    /// A login that is under way ends too. The client may log in again unless admission refuses it.
    pub fn disconnect(&self, key: NodeKey) -> bool {
        let account = self.services.core.table.find(&key);
        let connections = account.map(|account| account.expel(Close::Disconnected)).unwrap_or_default();
        connections.iter().for_each(|connection| self.services.derp.close(connection, Close::Disconnected));
        self.services.udp.all().fold(!connections.is_empty(), |any, service| service.disconnect(&key) | any)
    }

    /// Ends once each of the relay's runtimes has taken a turn, so a watchdog can put a time limit on it. Works on
    /// any async runtime.
    pub async fn responsive(&self) {
        if let Some(front_door) = self.services.front_door.get() {
            let _ = front_door.spawn(async {}).await;
        }
        self.services.derp.ping().await;
    }

    /// Subscribes to what happens from now on.
    pub fn events(&self) -> Events {
        Events(self.services.core.events.subscribe())
    }

    /// Stores the UDP flows, stops accepting, gives queued packets two seconds to leave, closes every socket and ends every
    /// thread. It blocks until then.
    pub fn shutdown(self) {}

    /// The same without blocking the caller's thread. Works on any async runtime.
    pub async fn shutdown_async(mut self) {
        let store = self.services.flow_store.clone();
        if let Some(front_door) = self.services.front_door.get() {
            let _ = front_door.spawn_blocking(move || store.save(Save::Last)).await;
        }
        self.running.stop().await;
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.services.flow_store.save(Save::Last);
    }
}

impl std::fmt::Debug for Relay {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Relay").field("addresses", &self.services.addresses).finish_non_exhaustive()
    }
}
