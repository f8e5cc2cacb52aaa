//! Secure connections, through a real relay and through one that lies.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use relayd::{Relay, Tls};
use relayd_client::{Client, Connection, ErrorKind, NodeKey, Path, SecretKey};
use relayd_dial::FrameReader;
use relayd_wire::derp::{kind, put_frame, split_key};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::timeout;

use crate::rig::{PATIENCE, User, any_port, converse_by, derp_only, wait_until, with_udp};

const WORDS: &[u8] = b"only for the peer. ";

async fn pair(caller: &User, server: &User) -> (Connection, Connection) {
    server.client.allow([caller.key]).unwrap();
    let both = async { tokio::try_join!(caller.client.connect(server.key), server.client.accept()) };
    let (near, far) = timeout(PATIENCE, both).await.unwrap().unwrap();
    assert_eq!((near.peer(), far.peer()), (server.key, caller.key));
    (near, far)
}

async fn echo((near, far): &(Connection, Connection), words: usize) {
    let message = WORDS.repeat(words);
    let (mut send, mut receive) = near.open_bi().await.unwrap();
    let write = async { (send.write_all(&message).await.unwrap(), send.finish().unwrap()) };
    let serve = async {
        let (mut send, mut receive) = far.accept_bi().await.unwrap();
        (tokio::io::copy(&mut receive, &mut send).await.unwrap(), send.finish().unwrap())
    };
    let all = async { tokio::join!(write, serve, receive.read_to_end(message.len())) };
    assert!(timeout(PATIENCE, all).await.unwrap().2.unwrap() == message);
}

#[tokio::test]
async fn a_connection_outlives_changes_of_path_and_a_restart_of_the_relay() {
    let relay = derp_only().tls(Tls::Off).start().unwrap();
    let ((a, b), address) =
        ((User::of(&relay).await, User::of(&relay).await), relay.addresses().derp.unwrap());
    let connections = pair(&a, &b).await;
    echo(&connections, 20_000).await;

    relay.shutdown_async().await;
    let relay = with_udp().tls(Tls::Off).derp(address).start().unwrap();
    converse_by(Path::Udp, &a, &b).await;
    echo(&connections, 20_000).await;
    assert!(relay.stats().peer_relay_forwarded.bytes > 100_000);

    relay.shutdown_async().await;
    let _relay = derp_only().tls(Tls::Off).derp(address).start().unwrap();
    echo(&connections, 20_000).await;
    connections.0.send_datagram(WORDS.into()).unwrap();
    assert_eq!(connections.1.read_datagram().await.unwrap(), WORDS);
}

#[tokio::test]
async fn only_those_who_are_allowed_get_in() {
    let relay = derp_only().start().unwrap();
    let (server, friend, stranger) = (User::of(&relay).await, User::of(&relay).await, User::of(&relay).await);
    let connections = pair(&friend, &server).await;
    let refused = stranger.client.connect(server.key).await.unwrap_err();
    assert!(
        refused.kind() == ErrorKind::Refused && refused.to_string().contains(&stranger.key.to_string()),
        "{refused}"
    );
    assert_eq!(server.client.connect(friend.key).await.unwrap_err().kind(), ErrorKind::Refused);

    server.client.allow_anyone().unwrap();
    let (_, far) = tokio::try_join!(stranger.client.connect(server.key), server.client.accept()).unwrap();
    assert_eq!(far.peer(), stranger.key);

    server.client.close().await;
    timeout(PATIENCE, connections.0.closed()).await.unwrap();
    assert_eq!(server.client.accept().await.unwrap_err().kind(), ErrorKind::Stopped);
}

type Packets = Vec<(NodeKey, Vec<u8>)>;

/// A client whose relay passes every packet, with the key that goes with it, through `lie`, in either direction.
async fn deceived(relay: &Relay, lie: impl Fn(NodeKey, &[u8]) -> Packets + Send + Sync + 'static) -> User {
    let (listener, honest) = (TcpListener::bind(any_port()).await.unwrap(), relay.addresses().derp.unwrap());
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let (mut client, mut server) =
            (listener.accept().await.unwrap().0, TcpStream::connect(honest).await.unwrap());
        let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
        tokio::select! {
            _ = pass(from_client, to_server, &lie) => {}
            _ = pass(from_server, to_client, &lie) => {}
        }
    });
    let secret = SecretKey::generate();
    User {
        key: secret.public_key(),
        client: Client::builder(&url, secret).udp(false).connect().await.unwrap(),
    }
}

async fn pass(
    from: impl AsyncReadExt + Unpin,
    mut to: impl AsyncWriteExt + Unpin,
    lie: &impl Fn(NodeKey, &[u8]) -> Packets,
) -> std::io::Result<()> {
    let (mut from, mut head) = (BufReader::new(from), Vec::new());
    while !head.ends_with(b"\r\n\r\n") {
        from.read_until(b'\n', &mut head).await?;
    }
    to.write_all(&head).await?;
    let mut frames = FrameReader::new(Vec::new());
    loop {
        let (frame, mut bytes) = (frames.read(&mut from).await?, Vec::new());
        match (frame.kind, split_key(frame.body)) {
            (kind::SEND_PACKET | kind::RECV_PACKET, Some((key, packet))) => {
                for (key, packet) in lie(key, packet) {
                    put_frame(&mut bytes, frame.kind, [key.as_bytes(), &packet]);
                }
            }
            _ => put_frame(&mut bytes, frame.kind, [frame.body]),
        }
        to.write_all(&bytes).await?;
    }
}

#[tokio::test]
async fn a_relay_that_tampers_and_replays_neither_reads_nor_changes_anything() {
    let relay = derp_only().tls(Tls::Off).start().unwrap();
    let seen = Arc::new(Mutex::new(Packets::new()));
    let (record, count) = (seen.clone(), AtomicUsize::new(0));
    let a = deceived(&relay, move |key, packet| {
        let (number, mut seen, mut changed) = (count.fetch_add(1, Relaxed), record.lock(), packet.to_vec());
        seen.push((key, packet.to_vec()));
        // Past the header, so that the forgery is taken for the connection's own.
        changed[packet.len() - 1 - number % 16] ^= 1;
        let mut packets =
            vec![(key, changed), (key, packet.to_vec()), (key, packet.to_vec()), seen[number / 2].clone()];
        // A changed first packet spoils the handshake, which a relay can as well do by dropping it.
        packets.rotate_left(usize::from(number == 0));
        packets
    });
    let (a, b) = (a.await, User::of(&relay).await);
    let connections = pair(&a, &b).await;
    for words in [b"first", b"other"] {
        connections.0.send_datagram(words[..].into()).unwrap();
        assert_eq!(connections.1.read_datagram().await.unwrap(), &words[..]);
    }
    echo(&connections, 3000).await;
    let seen = seen.lock().clone();
    assert!(
        seen.len() > 50 && seen.iter().all(|(_, packet)| !packet.windows(WORDS.len()).any(|it| it == WORDS))
    );
}

#[tokio::test]
async fn a_relay_that_swaps_peers_is_found_out_by_either_side() {
    let relay = derp_only().tls(Tls::Off).start().unwrap();
    let (friend, impostor) = (SecretKey::generate().public_key(), User::of(&relay).await);
    let real = impostor.key;
    let swap = move |key, packet: &[u8]| vec![(if key == friend { real } else { friend }, packet.to_vec())];
    let victim = deceived(&relay, swap).await;
    impostor.client.allow_anyone().unwrap();
    victim.client.allow([friend]).unwrap();

    let error = victim.client.connect(friend).await.unwrap_err();
    assert!(error.to_string().contains("did not prove its key"), "{error}");
    assert!(impostor.client.connect(victim.key).await.is_err());
    let failed = async || victim.client.drops().contains(&("handshake_failed", 1));
    tokio::select! {
        () = wait_until("the failed handshake", failed) => {}
        accepted = victim.client.accept() => panic!("{accepted:?}"),
    }
}
