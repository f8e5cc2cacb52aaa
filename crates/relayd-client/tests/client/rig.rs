use std::net::SocketAddr;
use std::time::Duration;

use relayd::Relay;
use relayd_client::{Builder, Client, NodeKey, Path, SecretKey};
use tokio::time::{sleep, timeout};

pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn any_port() -> SocketAddr {
    ([127, 0, 0, 1], 0).into()
}

pub fn derp_only() -> relayd::Builder {
    Relay::builder().derp(any_port()).shards(1)
}

pub fn with_udp() -> relayd::Builder {
    derp_only().peer_relay(any_port()).allocate_for_anyone(true)
}

pub fn builder(relay: &Relay, key: SecretKey) -> Builder {
    let address = relay.addresses().derp.unwrap();
    match relay.derp_map().unwrap().pin() {
        Some(pin) => Client::builder(&format!("https://{address}"), key).pin(pin),
        None => Client::builder(&format!("http://{address}"), key),
    }
}

pub async fn wait_until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let polling = async {
        while !condition().await {
            sleep(Duration::from_millis(20)).await;
        }
    };
    assert!(timeout(PATIENCE, polling).await.is_ok(), "waited in vain for {what}");
}

pub struct User {
    pub key: NodeKey,
    pub client: Client,
}

impl User {
    pub async fn of(relay: &Relay) -> Self {
        Self::with(relay, |builder| builder).await
    }

    pub async fn with(relay: &Relay, adjust: impl FnOnce(Builder) -> Builder) -> Self {
        let secret = SecretKey::generate();
        Self { key: secret.public_key(), client: adjust(builder(relay, secret)).connect().await.unwrap() }
    }

    pub async fn next(&self) -> (NodeKey, Vec<u8>) {
        timeout(PATIENCE, self.client.recv()).await.unwrap().unwrap()
    }

    /// Sends once, and skips what earlier attempts left.
    pub async fn reaches(&self, to: &Self, payload: &[u8]) -> bool {
        self.client.send(to.key, payload).await.unwrap();
        let arrival = async { while to.next().await != (self.key, payload.to_vec()) {} };
        timeout(Duration::from_millis(200), arrival).await.is_ok()
    }
}

/// Waits until fresh payloads pass both ways while both sides report `path`.
pub async fn converse_by(path: Path, a: &User, b: &User) {
    wait_until(&format!("traffic by {path:?}"), async || {
        let (paths, payload) = ([a.client.path(b.key), b.client.path(a.key)], rand::random::<[u8; 16]>());
        a.reaches(b, &payload).await & b.reaches(a, &payload).await && paths == [path; 2]
    })
    .await;
}
