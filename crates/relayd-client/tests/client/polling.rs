//! `try_send` and `poll_recv`.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Waker};

use relayd_client::{ErrorKind, Path};
use relayd_common::limits::client::SEND_QUEUE;
use tokio::task::yield_now;
use tokio::time::timeout;

use crate::rig::{PATIENCE, User, converse_by, derp_only, wait_until, with_udp};

#[tokio::test]
async fn try_send_refuses_when_the_queue_is_full_and_what_it_took_arrives() {
    let relay = derp_only().start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    assert!(b.client.poll_recv(&mut Context::from_waker(Waker::noop())).is_pending());
    // The runtime has one thread, so nothing empties the queue before the next await.
    for number in 0..SEND_QUEUE {
        a.client.try_send(b.key, &number.to_be_bytes()).unwrap();
    }
    assert_eq!(a.client.try_send(b.key, b"refused").unwrap_err().kind(), ErrorKind::WouldBlock);
    assert_eq!(a.client.try_send(b.key, &vec![0; 65_537]).unwrap_err().kind(), ErrorKind::Invalid);
    for number in 0..SEND_QUEUE {
        let polled = timeout(PATIENCE, poll_fn(|cx| b.client.poll_recv(cx))).await.unwrap();
        assert_eq!(polled.unwrap(), (a.key, number.to_be_bytes().to_vec()));
    }
    a.client.try_send(b.key, b"taken").unwrap();
    assert_eq!(b.next().await, (a.key, b"taken".to_vec()));
}

#[tokio::test]
async fn try_send_uses_udp_from_a_thread_outside_the_runtime() {
    let relay = with_udp().start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    converse_by(Path::Udp, &a, &b).await;
    let before = relay.stats().derp_received.bytes;
    std::thread::scope(|scope| scope.spawn(|| a.client.try_send(b.key, &[7; 1200])).join().unwrap()).unwrap();
    while b.next().await != (a.key, vec![7; 1200]) {}
    assert!(relay.stats().derp_received.bytes < before + 1200);
}

#[tokio::test]
async fn recv_and_poll_recv_may_wait_at_once() {
    let relay = derp_only().start().unwrap();
    let (a, b) = (User::of(&relay).await, Arc::new(User::of(&relay).await));
    let mut waiters = Vec::new();
    for polls in [false, true, false] {
        let b = b.clone();
        waiters.push(tokio::spawn(async move {
            if polls { poll_fn(|cx| b.client.poll_recv(cx)).await } else { b.client.recv().await }
        }));
        yield_now().await;
    }
    for sent in 1..=3 {
        a.client.send(b.key, b"one each").await.unwrap();
        wait_until("a waiter", async || waiters.iter().filter(|it| it.is_finished()).count() == sent).await;
    }
    for waiter in waiters {
        assert_eq!(waiter.await.unwrap().unwrap(), (a.key, b"one each".to_vec()));
    }
}
