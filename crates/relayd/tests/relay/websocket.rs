use std::io::{Read, Write};

use relayd::{Relay, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::{self, ClientRequestBuilder, Message};

use crate::support::derp::{Client, builder, client_info, every_kind_of_relay, frame};
use crate::support::udp::wait_until;

type Socket = tungstenite::WebSocket<Client>;

/// Sends the login in two messages, with `early_data` behind it, and returns the kind of frame that answers.
fn apply(relay: &Relay, early_data: &[u8]) -> (Socket, u8) {
    let secret = SecretKey::generate();
    let request = ClientRequestBuilder::new("ws://localhost/derp".parse().unwrap());
    let request = request.with_sub_protocol("chat").with_sub_protocol("derp");
    let (mut socket, _) = tungstenite::client(request, Client::dial(relay, secret.node_key())).ok().unwrap();
    assert_eq!(socket.read().unwrap().into_data()[0], kind::SERVER_KEY);
    let login = [&client_info(&secret, relay.key()), early_data].concat();
    for part in [&login[..3], &login[3..]] {
        socket.send(Message::binary(part.to_vec())).unwrap();
    }
    let answer = socket.read().unwrap().into_data()[0];
    (socket, answer)
}

/// The bytes before the close, and its code.
fn read_to_close(mut socket: Socket) -> (Vec<u8>, CloseCode) {
    let mut bytes = Vec::new();
    loop {
        match socket.read().unwrap() {
            Message::Close(frame) => return (bytes, frame.unwrap().code),
            message => bytes.extend(message.into_data()),
        }
    }
}

fn await_only_close(relay: &Relay, reason: &str) {
    let closes = || relay.stats().closes.into_iter().filter(|&(_, count)| count > 0).collect::<Vec<_>>();
    wait_until(reason, || !closes().is_empty());
    assert_eq!(closes(), [(reason, 1)]);
}

#[test]
fn no_packet_is_lost_at_the_login_or_at_a_shutdown() {
    for relay in every_kind_of_relay() {
        let mut native = Client::log_in(&relay);
        let (mut socket, answer) =
            apply(&relay, &frame(kind::SEND_PACKET, [native.key.as_bytes(), b"early"]));
        let (key, native_key) = (socket.get_ref().key, native.key);
        assert_eq!((answer, native.receive()), (kind::SERVER_INFO, (key, b"early".to_vec())));
        socket.send(Message::Ping("there?".into())).unwrap();
        assert_eq!(socket.read().unwrap(), Message::Pong("there?".into()));
        let sessions = relay.sessions();
        let session = sessions.clients.iter().find(|client| client.key == key).unwrap();
        assert_eq!(session.address, socket.get_ref().socket.local_addr().unwrap());
        assert_eq!(session.tls, if native.tls.is_some() { "rustls" } else { "off" });

        native.send(key, &[7; 60_000]);
        let first = socket.read().unwrap().into_data();
        let stopping = std::thread::spawn(move || relay.shutdown());
        native.assert_closed();
        drop(native);
        let (rest, code) = read_to_close(socket);
        let packet = frame(kind::RECV_PACKET, [native_key.as_bytes(), &[7; 60_000]]);
        assert!([&first[..], &rest].concat().starts_with(&packet));
        assert_eq!(code, CloseCode::Away);
        stopping.join().unwrap();
    }
}

#[test]
fn each_end_is_counted_once_under_its_reason() {
    for (message, reason, code) in [
        (Message::text("hello"), "bad_websocket", CloseCode::Protocol),
        (Message::binary(vec![0; 129 << 10]), "oversized_frame", CloseCode::Size),
        (Message::binary(frame(kind::SEND_PACKET, [b"short"])), "malformed_frame", CloseCode::Normal),
    ] {
        let relay = builder().start().unwrap();
        let (mut socket, _) = apply(&relay, &[]);
        socket.send(message).unwrap();
        assert_eq!(read_to_close(socket).1, code);
        await_only_close(&relay, reason);
    }
}

#[test]
fn a_refused_client_is_told_why() {
    let relay = builder().admission(|_| async { Verdict::refuse("members only") }).start().unwrap();
    assert_eq!(apply(&relay, &[]).1, kind::HEALTH);
    await_only_close(&relay, "refused");
}

#[test]
fn a_wrong_handshake_is_answered_with_its_fault() {
    let relay = builder().start().unwrap();
    let (mut client, mut answer) = (Client::dial(&relay, relay.key()), String::new());
    let headers = "Connection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Protocol: derp\r\nSec-WebSocket-Version: 13";
    client.write_all(format!("GET /derp HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).unwrap();
    client.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 400") && answer.contains("Sec-WebSocket-Key"), "{answer}");
    await_only_close(&relay, "bad_websocket");
}
