//! The addresses at which clients are told to look for the peer relay.

mod local;
mod probe;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use socket2::Socket;
use tokio::sync::Notify;

use self::local::Local;
use self::probe::Prober;
pub(super) use self::probe::{ProbeDrop, Probes};
use crate::api::Host;
use crate::config::PeerRelayOptions;

/// The pause between searches for the peer relay's addresses. NATs forget a mapping after as little as 30 s.
const DISCOVERY_INTERVAL: Duration = Duration::from_secs(20);

pub(super) const NO_ADDRESS: &str = "the peer relay knows no address at which clients can reach it; \
    set advertise to an IP:PORT, or to a HOST:PORT that resolves";

#[derive(Default)]
pub(crate) struct Advertiser {
    pub(super) advertised: RwLock<Vec<SocketAddr>>,
    pub(super) probes: Probes,
    /// What the options say, from the start or a reload, until the task that keeps it current takes it.
    local: Mutex<Option<Local>>,
    replaced: Notify,
    /// A handle on one of the peer relay's sockets, until the prober takes it.
    socket: Mutex<Option<Socket>>,
}

impl Advertiser {
    /// Waits for DNS.
    pub(super) fn new(
        options: &PeerRelayOptions,
        host: Option<&Host>,
        bound: SocketAddr,
        socket: Option<Socket>,
    ) -> Self {
        let local = Local::new(options, host, bound);
        let advertised = local.addresses(&[]);
        report(&advertised);
        Self {
            advertised: RwLock::new(advertised),
            probes: Probes::default(),
            local: Mutex::new(Some(local)),
            replaced: Notify::new(),
            socket: Mutex::new(socket),
        }
    }

    /// Replaces the STUN servers, by host and port, that `source` offers.
    #[cfg(any(feature = "tailnet", test))]
    pub fn set_stun_servers(&self, source: &str, servers: Vec<(String, u16)>) {
        self.probes.set_servers(source, servers);
    }

    /// Waits for DNS.
    pub(super) fn replace(&self, options: &PeerRelayOptions, host: Option<&Host>, bound: SocketAddr) {
        let local = Local::new(options, host, bound);
        self.publish(local.addresses(&[]));
        *self.local.lock() = Some(local);
        self.replaced.notify_one();
    }

    pub(super) async fn keep_current(&self) {
        let socket = self.socket.lock().take();
        loop {
            let local = self.local.lock().take();
            // What the last round was about to publish may be older.
            if let Some(local) = &local {
                self.publish(local.addresses(&[]));
            }
            let follow = async {
                match local.filter(Local::may_change) {
                    Some(local) => {
                        self.follow(local, socket.as_ref().and_then(|socket| socket.try_clone().ok())).await
                    }
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                () = follow => return,
                () = self.replaced.notified() => {}
            }
        }
    }

    async fn follow(&self, mut local: Local, socket: Option<Socket>) {
        let mut prober = socket.zip(local.wildcard()).map(|(socket, bound)| Prober::new(socket, bound));
        loop {
            let _ = tokio::time::timeout(DISCOVERY_INTERVAL, self.probes.servers_changed()).await;
            // STUN goes first, so that a slow resolver does not delay the public address.
            if let Some(prober) = &mut prober {
                prober.refresh(&self.probes).await;
                self.publish(local.addresses(prober.seen()));
            }
            let Ok(refreshed) = tokio::task::spawn_blocking(move || local.refreshed()).await else { return };
            local = refreshed;
            self.publish(local.addresses(prober.as_ref().map_or(&[], Prober::seen)));
        }
    }

    fn publish(&self, addresses: Vec<SocketAddr>) {
        if std::mem::replace(&mut *self.advertised.write(), addresses.clone()) != addresses {
            report(&addresses);
        }
    }
}

fn report(addresses: &[SocketAddr]) {
    if addresses.is_empty() {
        tracing::warn!("no endpoint can be allocated: {NO_ADDRESS}");
    } else {
        tracing::info!("the peer relay advertises {addresses:?}");
    }
}
