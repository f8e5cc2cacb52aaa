//! What the process says to its surroundings: its failure, standard output, the log, and systemd.

use std::net::TcpListener;

use caps::{CapSet, Capability};
use listenfd::ListenFd;
use relayd::Relay;
pub use relayd_command::{Failure, logging, output, print};
use sd_notify::NotifyState;

/// The image's binary has capabilities that are only permitted, since with effective ones it could not run where one is withheld.
/// Call it before any thread starts.
pub fn use_permitted_capabilities() {
    // Whatever needs one says so if it is missing.
    let _ = caps::read(None, CapSet::Permitted).and_then(|all| caps::set(None, CapSet::Effective, &all));
}

/// Takes from the calling thread what the systemd unit grants only to load the kernel's program. The relay's own
/// threads do that for themselves. Root keeps all, since it could take them back.
pub fn drop_loading_capabilities() {
    let holds = |capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(false);
    if holds(Capability::CAP_BPF) && !holds(Capability::CAP_SYS_ADMIN) {
        for set in [CapSet::Effective, CapSet::Permitted] {
            // Giving one up cannot be refused.
            let _ =
                [Capability::CAP_BPF, Capability::CAP_NET_ADMIN].map(|spent| caps::drop(None, set, spent));
        }
    }
}

// systemd's socket activation, notifications and watchdog. Under any other parent none of this does anything.

/// Call it before any thread starts, because it changes the environment.
pub fn inherited_listeners() -> Result<Vec<TcpListener>, String> {
    let mut sockets = ListenFd::from_env();
    let taken = (0..sockets.len()).filter_map(|index| sockets.take_tcp_listener(index).transpose());
    taken.collect::<Result<_, _>>().map_err(|cause| {
        format!("cannot use a socket that was passed in: {cause}. The socket unit may have only ListenStream ports.")
    })
}

pub fn notify(state: NotifyState<'_>) {
    if let Err(cause) = sd_notify::notify(&[state]) {
        tracing::warn!("cannot reach systemd at NOTIFY_SOCKET: {cause}");
    }
}

/// Never ends. If a thread of the relay hangs, so does this, and systemd restarts the service.
pub async fn feed_watchdog(relay: &Relay) {
    let Some(limit) = sd_notify::watchdog_enabled() else { return std::future::pending().await };
    loop {
        relay.responsive().await;
        notify(NotifyState::Watchdog);
        tokio::time::sleep(limit / 3).await;
    }
}
