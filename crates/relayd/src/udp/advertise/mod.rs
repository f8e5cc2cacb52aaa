//! The addresses at which clients are told to look for the peer relay.

mod interfaces;
mod local;
mod names;
mod probe;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::limits::udp::{DISCOVERY_INTERVAL, MAX_ADVERTISED};

pub(super) use self::local::Local;
use self::probe::Prober;
pub(super) use self::probe::{ProbeDrop, Probes};
use crate::context::Context;

pub(super) const NO_ADDRESS: &str = "the peer relay knows no address at which clients can reach it; \
    set advertise to an IP:PORT, or to a HOST:PORT that resolves";

/// Keeps the advertised addresses current until the relay stops.
pub(crate) async fn discover(context: Arc<Context>) {
    context.stopping.run_until_cancelled(refresh_forever(&context)).await;
}

async fn refresh_forever(context: &Context) {
    let udp = &context.udp;
    let socket = udp.probes.take_socket();
    let Some(mut local) = udp.local.clone().filter(Local::may_change) else { return };
    let mut prober = socket.zip(local.wildcard()).map(|(socket, bound)| Prober::new(socket, bound));
    loop {
        let _ = tokio::time::timeout(DISCOVERY_INTERVAL, udp.probes.servers_changed()).await;
        // STUN goes first, so that a slow resolver does not delay the public address.
        if let Some(prober) = &mut prober {
            prober.refresh(&udp.probes).await;
            publish(context, local.addresses(prober.seen()));
        }
        let Ok(refreshed) = tokio::task::spawn_blocking(move || local.refreshed()).await else { return };
        local = refreshed;
        publish(context, local.addresses(prober.as_ref().map_or(&[], Prober::seen)));
    }
}

fn publish(context: &Context, addresses: Vec<SocketAddr>) {
    let before = std::mem::replace(&mut *context.udp.advertised.write(), addresses.clone());
    if before != addresses {
        report(&addresses);
    }
}

pub(super) fn report(addresses: &[SocketAddr]) {
    if addresses.is_empty() {
        tracing::warn!("no endpoint can be allocated: {NO_ADDRESS}");
    } else {
        tracing::info!("the peer relay advertises {addresses:?}");
    }
}

/// The first of each address, as many as are advertised.
fn distinct(found: impl IntoIterator<Item = SocketAddr>) -> Vec<SocketAddr> {
    let mut addresses = Vec::new();
    for address in found.into_iter().map(|found| SocketAddr::new(found.ip().to_canonical(), found.port())) {
        if addresses.len() < MAX_ADVERTISED && !addresses.contains(&address) {
            addresses.push(address);
        }
    }
    addresses
}

/// An IPv6 socket on every interface serves IPv4 too.
fn serves(bound: SocketAddr, address: &SocketAddr) -> bool {
    address.is_ipv4() || bound.is_ipv6()
}
