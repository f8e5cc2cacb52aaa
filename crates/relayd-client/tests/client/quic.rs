//! The `quic` example's own code.

#[path = "../../examples/quic/echo.rs"]
mod echo;
#[path = "../../examples/quic/socket.rs"]
mod socket;

use std::sync::Arc;

use relayd::Relay;
use relayd_client::Path;
use tokio::time::timeout;

use crate::rig::{PATIENCE, User, converse_by, derp_only, with_udp};

const BYTES: u64 = 1 << 20;

async fn echo_by(path: Path, relay: &Relay) {
    let (a, b) = (User::of(relay).await, User::of(relay).await);
    converse_by(path, &a, &b).await;
    let [server, caller] = [a, b].map(|user| (Arc::new(user.client), user.key));
    let message: Vec<u8> = rand::random_iter().take(BYTES as usize).collect();
    let reply = timeout(PATIENCE, echo::round_trip(server, caller, &message)).await.unwrap().unwrap();
    assert!(reply == message);
}

#[tokio::test]
async fn a_stream_is_echoed_over_derp() {
    let relay = derp_only().start().unwrap();
    echo_by(Path::Derp, &relay).await;
    assert!(relay.stats().derp_received.bytes > 2 * BYTES);
}

#[tokio::test]
async fn a_stream_is_echoed_over_the_peer_relay() {
    let relay = with_udp().start().unwrap();
    echo_by(Path::Udp, &relay).await;
    assert!(relay.stats().peer_relay_forwarded.bytes > BYTES);
}
