//! Admission while the relay can open no descriptor at all.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use relayd_wire::derp::{HEADER_LEN, Header, kind, put_frame};
use relayd_wire::key::SecretKey;

use crate::rig::{Home, LOCAL, Process, field, start, succeeds};

/// Lowers or raises the soft limit of a running relay, which keeps what it has open.
fn limit_descriptors(relay: &Process, count: u32) {
    let mut prlimit = Command::new("prlimit");
    succeeds(prlimit.arg(format!("--pid={}", relay.0.id())).arg(format!("--nofile={count}:")));
}

fn next_frame(stream: &mut TcpStream) -> (u8, Vec<u8>) {
    let mut header = [0; HEADER_LEN];
    stream.read_exact(&mut header).unwrap();
    let header = Header::peek(&header).unwrap();
    let mut body = vec![0; header.body_len];
    stream.read_exact(&mut body).unwrap();
    (header.kind, body)
}

/// An accepted connection, and the frame that would log it in.
fn greet(summary: &str, secret: &SecretKey) -> (TcpStream, Vec<u8>) {
    let mut stream = TcpStream::connect(field(summary, "DERP")).unwrap();
    stream.set_read_timeout(Some(std::time::Duration::from_secs(30))).unwrap();
    stream.write_all(b"GET /derp HTTP/1.1\r\nUpgrade: DERP\r\nDerp-Fast-Start: 1\r\n\r\n").unwrap();
    let server = next_frame(&mut stream).1[8..40].try_into().unwrap();
    let (mut sealed, mut login) = (Vec::new(), Vec::new());
    secret.shared_with(&server).seal(br#"{"version":2}"#, &mut sealed);
    put_frame(&mut login, kind::CLIENT_INFO, [secret.node_key().as_bytes(), &sealed]);
    (stream, login)
}

fn log_in((mut stream, login): (TcpStream, Vec<u8>)) -> ((u8, Vec<u8>), TcpStream) {
    stream.write_all(&login).unwrap();
    (next_frame(&mut stream), stream)
}

#[test]
fn a_lack_of_descriptors_does_not_open_a_fail_open_relay() {
    let verifier = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = verifier.local_addr().unwrap().port();
    std::thread::spawn(move || verifier.incoming().for_each(drop));
    for host in ["127.0.0.1", "localhost"] {
        let home = Home::new();
        let options = format!("{LOCAL} --tls off --fail-open --verify-url http://{host}:{port}/");
        let (relay, summary) = start(&mut home.relayd(&options));
        let [first, second, third] = [(); 3].map(|()| greet(&summary, &SecretKey::generate()));
        // Once before the verifier is known to be down, and once after.
        let assert_refused = |stranger| {
            limit_descriptors(&relay, 0);
            let ((answer, why), _stream) = log_in(stranger);
            assert_eq!(answer, kind::HEALTH, "{host}");
            assert!(String::from_utf8(why).unwrap().contains("too busy"), "{host}");
            limit_descriptors(&relay, 256);
        };
        assert_refused(first);
        assert_eq!(log_in(second).0.0, kind::SERVER_INFO);
        assert_refused(third);
    }
}

#[test]
fn a_reload_that_lacked_descriptors_revokes_once_there_are_some() {
    let (home, secret) = (Home::new(), SecretKey::generate());
    home.write("keys", secret.node_key().to_string());
    let (mut relay, summary) = start(&mut home.relayd(&format!("{LOCAL} --tls off --allow-keys-file keys")));
    let mut log = BufReader::new(relay.0.stderr.take().unwrap()).lines().map(Result::unwrap);
    let ((answer, _), mut client) = log_in(greet(&summary, &secret));
    assert_eq!(answer, kind::SERVER_INFO);

    home.write("keys", "# nobody");
    limit_descriptors(&relay, 0);
    relay.signal("HUP");
    let failure = log.find(|line| line.contains("reload failed")).unwrap();
    assert!(failure.contains("is tried until it works"), "{failure}");
    limit_descriptors(&relay, 256);
    assert_eq!(client.read(&mut [0]).unwrap(), 0);

    // The shortage that is over must not be blamed for the next fault.
    home.write("keys", "no key");
    relay.signal("HUP");
    assert!(log.find(|line| line.contains("reload failed")).unwrap().contains("nothing changed"));
    assert!(log.next().unwrap().contains("no key is revoked"));
}
