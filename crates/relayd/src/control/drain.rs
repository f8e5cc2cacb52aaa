//! Moves the clients to the other servers of the region.
//!
//! A stock client tries its region's servers in order, and takes the first that accepts TCP. So the front door stops listening, and this
//! closes the clients a few at a time. An endpoint loses only its pings at first: its clients then leave it without losing data.

use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::operator::DRAIN_TIME;
use relayd_derp::Close;
use relayd_sessions::{Connection, EndpointEnd, Way};
use relayd_wire::status::Drained;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::api::invalid;
use crate::dataplane::derp::Derp;
use crate::dataplane::peer_relay::PeerRelay;

const STEP: Duration = Duration::from_millis(250);
/// A stock client trusts a path for 6.5 s after its last pong.
const ENDPOINT_GRACE: Duration = Duration::from_secs(8);

/// `None` ends a drain.
pub(crate) fn set(derp: &Derp, time: Option<Duration>) -> Result<(), Error> {
    if time.is_some_and(|time| time > DRAIN_TIME) {
        return Err(invalid("a drain takes at most an hour"));
    }
    if derp.core.drain.send_if_modified(|drain| std::mem::replace(drain, time) != time) {
        tracing::info!(
            seconds = time.map(|time| time.as_secs()),
            "{}",
            if time.is_some() { "draining" } else { "serving again" }
        );
    }
    Ok(())
}

fn clients(derp: &Derp) -> Vec<Arc<Connection>> {
    let connections = derp.core.table.connections().into_iter().map(|(connection, _)| connection);
    connections.filter(|connection| !connection.is_mesh() && !connection.flags.own).collect()
}

pub(crate) fn progress(derp: &Derp) -> Drained {
    Drained {
        draining: derp.core.is_draining(),
        clients: clients(derp).len(),
        endpoints: derp.core.table.endpoints.count(),
    }
}

/// Runs for ever.
pub(crate) async fn follow(derp: Arc<Derp>, peer_relay: Arc<PeerRelay>) {
    let mut drain = derp.core.drain.subscribe();
    loop {
        let time = *drain.borrow_and_update();
        peer_relay.bridge.set_draining(time.is_some());
        for endpoint in derp.core.table.endpoints.all() {
            // The kernel would pass the pings on.
            let is_steered = endpoint.snapshot().ways.contains(&Way::Bridged);
            if !is_steered {
                endpoint.set_ways([if time.is_some() { Way::Watched } else { Way::Udp }; 2]);
            }
        }
        tokio::select! {
            () = move_off(&derp, &peer_relay, time.unwrap_or_default()), if time.is_some() => {}
            _ = drain.changed() => {}
        }
    }
}

/// Never ends, since a login may still have been under way.
async fn move_off(derp: &Derp, peer_relay: &PeerRelay, time: Duration) {
    let (start, at_first) = (Instant::now(), clients(derp).len());
    loop {
        sleep(STEP).await;
        let left = time.saturating_sub(start.elapsed()).div_duration_f64(time.max(STEP));
        for connection in clients(derp).iter().skip((at_first as f64 * left) as usize) {
            derp.close(connection, Close::Drained);
        }
        if start.elapsed() >= ENDPOINT_GRACE {
            for endpoint in derp.core.table.endpoints.all() {
                peer_relay.end_endpoint(endpoint.vni, EndpointEnd::Disconnected);
            }
        }
    }
}
