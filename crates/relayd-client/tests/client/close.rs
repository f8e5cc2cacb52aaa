//! `close`.

use std::future::poll_fn;

use relayd::Tls;
use relayd_client::{ErrorKind, Path, SecretKey};
use tokio::time::timeout;

use crate::rig::{PATIENCE, User, builder, converse_by, derp_only, wait_until, with_udp};

#[tokio::test]
async fn what_is_queued_arrives_whether_or_not_the_client_had_logged_in() {
    for (tls, logs_in_first) in [(Tls::SelfSigned, true), (Tls::SelfSigned, false), (Tls::Off, true)] {
        let relay = derp_only().tls(tls).start().unwrap();
        let b = User::of(&relay).await;
        let builder = builder(&relay, SecretKey::generate());
        let a = if logs_in_first { builder.connect().await } else { builder.start() }.unwrap();
        for number in 0..200 {
            a.try_send(b.key, &[number; 1000]).unwrap();
        }
        a.close().await;
        for number in 0..200 {
            assert_eq!(b.next().await.1, [number; 1000]);
        }
        wait_until("the closed client to leave", async || relay.stats().derp_clients == 1).await;
        assert_eq!(relay.stats().derp_logins, 2);
    }
}

#[tokio::test]
async fn every_call_then_fails_and_a_waiting_one_ends() {
    let relay = with_udp().start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    converse_by(Path::Udp, &a, &b).await;
    let waiting = async {
        loop {
            if let Err(error) = a.client.recv().await {
                return error;
            }
        }
    };
    let closing = async { tokio::join!(biased; waiting, a.client.close(), a.client.close()) };
    let errors = [
        timeout(PATIENCE, closing).await.unwrap().0,
        a.client.send(b.key, b"late").await.unwrap_err(),
        a.client.try_send(b.key, b"late").unwrap_err(),
        poll_fn(|cx| a.client.poll_recv(cx)).await.unwrap_err(),
    ];
    for error in errors {
        assert!(error.kind() == ErrorKind::Stopped && error.to_string().contains("was closed"), "{error}");
    }
    assert_eq!(a.client.path(b.key), Path::Disconnected);
}

#[tokio::test]
async fn what_had_arrived_can_still_be_taken() {
    let relay = derp_only().start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    b.client.send(a.key, b"kept").await.unwrap();
    wait_until("the relay to pass it on", async || relay.stats().derp_sent.packets == 1).await;
    a.client.close().await;
    assert_eq!(a.next().await, (b.key, b"kept".to_vec()));
    assert_eq!(a.client.recv().await.unwrap_err().kind(), ErrorKind::Stopped);
}

#[tokio::test]
async fn it_ends_although_the_relay_is_gone() {
    let relay = derp_only().start().unwrap();
    let a = User::of(&relay).await;
    relay.shutdown_async().await;
    wait_until("the loss", async || a.client.path(a.key) == Path::Disconnected).await;
    a.client.send(a.key, b"never leaves").await.unwrap();
    timeout(PATIENCE, a.client.close()).await.unwrap();
    assert_eq!(a.client.recv().await.unwrap_err().kind(), ErrorKind::Stopped);
}
