//! What needs no UDP.

use relayd::{Tls, Verdict};
use relayd_client::{Client, ErrorKind, Path, SecretKey};
use relayd_dial::{Dialer, FrameReader, Trust};
use relayd_wire::derp::{kind, put_frame};
use tokio::io::AsyncWriteExt;

use crate::rig::{User, builder, converse_by, derp_only, wait_until, with_udp};

#[tokio::test]
async fn payloads_of_every_size_arrive_in_order_and_a_larger_one_is_named() {
    let relay = derp_only().start().unwrap();
    let (a, b) = (User::of(&relay).await, User::of(&relay).await);
    assert_eq!(a.client.path(b.key), Path::Derp);
    let payloads = [0, 1, 1400, 65_536].map(|length| vec![length as u8; length]);
    for payload in &payloads {
        a.client.send(b.key, payload).await.unwrap();
    }
    for payload in payloads {
        assert!(b.next().await == (a.key, payload));
    }
    assert_eq!(a.client.send(b.key, &vec![0; 65_537]).await.unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(relay.stats().derp_received.packets, 4);
}

#[tokio::test]
async fn a_plain_derp_peer_that_echoes_everything_works() {
    let (relay, secret) =
        (with_udp().tls(Tls::Off).start().unwrap(), relayd_wire::key::SecretKey::generate());
    let url = format!("http://{}", relay.addresses().derp.unwrap()).parse().unwrap();
    let (mut stream, welcome) = Dialer::new(url, &Trust::Anything).unwrap().dial(&secret).await.unwrap();
    tokio::spawn(async move {
        let mut frames = FrameReader::new(welcome.early);
        while let Ok(frame) = frames.read(&mut stream).await {
            if frame.kind == kind::RECV_PACKET {
                let mut echo = Vec::new();
                put_frame(&mut echo, kind::SEND_PACKET, [frame.body]);
                stream.write_all(&echo).await.unwrap();
            }
        }
    });
    let (user, plain) = (User::of(&relay).await, secret.node_key());
    for number in 0..20 {
        user.client.send(plain, &[number]).await.unwrap();
        assert_eq!(user.next().await, (plain, vec![number]));
    }
    assert_eq!((user.client.path(plain), relay.stats().peer_relay_endpoints), (Path::Derp, 0));
}

#[tokio::test]
async fn what_is_sent_before_the_login_arrives_and_a_lost_connection_is_made_again() {
    let (relay, secret) = (derp_only().start().unwrap(), SecretKey::generate());
    let b = User::of(&relay).await;
    let a = User { key: secret.public_key(), client: builder(&relay, secret).start().unwrap() };
    assert_eq!(a.client.path(b.key), Path::Disconnected);
    a.client.send(b.key, b"early").await.unwrap();
    assert_eq!(b.next().await, (a.key, b"early".to_vec()));

    assert!(relay.disconnect(a.key));
    wait_until("a new login", async || relay.stats().derp_logins == 3).await;
    converse_by(Path::Derp, &a, &b).await;
    drop(b);
    wait_until("the dropped client to leave", async || relay.stats().derp_clients == 1).await;

    relay.shutdown_async().await;
    wait_until("the loss", async || a.client.path(a.key) == Path::Disconnected).await;
    for _ in 0..2000 {
        a.client.send(a.key, b"never waits for a login").await.unwrap();
    }
}

#[tokio::test]
async fn a_caller_that_does_not_read_still_moves_to_udp() {
    let relay = with_udp().start().unwrap();
    let (deaf, flooder, friend) = (
        User::of(&relay).await,
        User::with(&relay, |builder| builder.udp(false)).await,
        User::of(&relay).await,
    );
    for _ in 0..2000 {
        flooder.client.send(deaf.key, b"flood").await.unwrap();
    }
    wait_until("the flood", async || relay.stats().derp_sent.packets > 1000).await;
    wait_until("UDP", async || {
        deaf.reaches(&friend, b"hi").await && deaf.client.path(friend.key) == Path::Udp
    })
    .await;
}

#[tokio::test]
async fn a_failed_first_login_says_why() {
    let relay = derp_only().admission(|_| async { Verdict::refuse("members only") }).start().unwrap();
    let refused = builder(&relay, SecretKey::generate()).connect().await.unwrap_err();
    assert!(
        refused.kind() == ErrorKind::Refused && refused.to_string().contains("members only"),
        "{refused}"
    );
    let wrong_pin = format!("sha256-raw:{}", "0".repeat(64));
    let distrusted = builder(&relay, SecretKey::generate()).pin(&wrong_pin).connect().await.unwrap_err();
    assert!(
        distrusted.kind() == ErrorKind::Connect && distrusted.to_string().contains("pinned"),
        "{distrusted}"
    );
}

#[tokio::test]
async fn a_ca_file_is_trusted() {
    let home = tempfile::tempdir().unwrap();
    let (cert, key) = (home.path().join("cert.pem"), home.path().join("key.pem"));
    let relay = derp_only().hostname("127.0.0.1").tls(Tls::FilesOrSelfSigned { cert: cert.clone(), key });
    let relay = relay.start().unwrap();
    let url = format!("https://{}", relay.addresses().derp.unwrap());
    let client = Client::builder(&url, SecretKey::generate()).ca_file(cert).connect().await.unwrap();
    assert_eq!(client.path(relay.key()), Path::Derp);
}

#[test]
fn wrong_settings_are_named_at_the_start() {
    let (client, pin) =
        (|url| Client::builder(url, SecretKey::generate()), format!("sha256-raw:{}", "0".repeat(64)));
    for (builder, cause) in [
        (client("localhost"), "https://"),
        (client("https://localhost").pin("00"), "64 hexadecimal"),
        (client("http://localhost").pin(&pin), "no certificate to pin"),
        (client("https://localhost").ca_file("missing.pem"), "missing.pem"),
        (client("https://localhost").pin(&pin).ca_file("ca.pem"), "only one"),
        (client("http://localhost").http_proxy("socks5://localhost"), "only an http://"),
        (client("http://localhost"), "tokio runtime"),
    ] {
        let error = builder.start().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_key_survives_its_text_and_never_prints_itself() {
    let key = SecretKey::generate();
    assert_eq!(key.expose_text().parse::<SecretKey>().unwrap().public_key(), key.public_key());
    assert!(!format!("{key:?}").contains(&key.expose_text()["privkey:".len()..]));
    assert!(key.public_key().to_string().parse::<SecretKey>().is_err());
}
