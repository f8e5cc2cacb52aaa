//! Clients of several relays.

use relayd::{Relay, Tls};
use relayd_client::{ErrorKind, Path, SecretKey};

use crate::rig::{User, builder, converse_by, wait_until, with_udp};

fn entry(relay: &Relay) -> relayd_client::Relay {
    relayd_client::Relay::new(&format!("http://{}", relay.addresses().derp.unwrap()))
}

fn relays<const N: usize>() -> [Relay; N] {
    [(); N].map(|()| with_udp().tls(Tls::Off).start().unwrap())
}

async fn user(first: &Relay, second: &Relay, udp: bool) -> User {
    let user = User::with(first, |builder| builder.relay(entry(second)).udp(udp)).await;
    wait_until("both logins", async || user.client.relays().iter().all(|relay| relay.is_connected)).await;
    user
}

#[tokio::test]
async fn the_first_datagram_finds_the_one_relay_that_both_have() {
    let [own, common, other] = relays();
    let (a, b) = (user(&own, &common, true).await, user(&other, &common, true).await);
    a.client.send(b.key, b"first").await.unwrap();
    assert_eq!(b.next().await, (a.key, b"first".to_vec()));
    converse_by(Path::Udp, &a, &b).await;
    assert_eq!(a.client.peer_status(b.key).unwrap().relay, Some(1));
    assert_eq!([&own, &common, &other].map(|relay| relay.stats().peer_relay_endpoints), [0, 1, 0]);
}

#[tokio::test]
async fn a_pair_moves_when_its_relay_goes() {
    for (udp, path) in [(true, Path::Udp), (false, Path::Derp)] {
        let mut relays = Vec::from(relays::<2>());
        let (a, b) = (user(&relays[0], &relays[1], udp).await, user(&relays[1], &relays[0], udp).await);
        converse_by(path, &a, &b).await;
        let carries = |relay: &Relay| relay.stats().peer_relay_endpoints > 0;
        let busy = relays.iter().position(carries).or(a.client.peer_status(b.key).unwrap().relay).unwrap();
        relays.remove(busy).shutdown_async().await;
        converse_by(path, &a, &b).await;
        assert_eq!(a.client.peer_status(b.key).unwrap().relay, Some(1 - busy));
    }
}

#[tokio::test]
async fn one_that_is_down_does_not_stop_the_start_and_one_given_twice_is_named() {
    let [down, up] = relays();
    let with_both = builder(&down, SecretKey::generate()).relay(entry(&up));
    down.shutdown_async().await;
    assert!(with_both.clone().connect().await.unwrap().relays()[1].is_connected);
    let twice = with_both.relay(entry(&up)).start().unwrap_err();
    assert!(twice.kind() == ErrorKind::Invalid && twice.to_string().contains("twice"), "{twice}");
}
