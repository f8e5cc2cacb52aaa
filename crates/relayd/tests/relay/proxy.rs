use std::io::Write;
use std::sync::mpsc;

use relayd::{ProxyHeader, Relay, Tls, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;

use crate::support::derp::{Client, builder, client_info};

const VERSION_2: &[u8] = b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xcb\0\x71\x07\x7f\0\0\x01\x01\x02\x01\xbb";

fn log_in(relay: &Relay, preamble: &[&[u8]], joined: &[u8], headers: &str) -> Client {
    let secret = SecretKey::generate();
    let mut client = Client::dial(relay, secret.node_key());
    preamble.iter().for_each(|piece| client.socket.write_all(piece).unwrap());
    let mut opening = joined.to_vec();
    if let Some(tls) = &mut client.tls {
        tls.write_tls(&mut opening).unwrap();
    }
    client.socket.write_all(&opening).unwrap();
    let request = format!("GET /derp HTTP/1.1\r\nUpgrade: DERP\r\nDerp-Fast-Start: 1\r\n{headers}\r\n");
    client.write_all(&[request.as_bytes(), &client_info(&secret, relay.key())].concat()).unwrap();
    assert_eq!([(); 2].map(|()| client.next().unwrap().0), [kind::SERVER_KEY, kind::SERVER_INFO]);
    client
}

#[test]
fn admission_and_sessions_see_the_client_of_a_proxy_header() {
    for tls in [Tls::SelfSigned, Tls::Off] {
        let (asked, applicants) = mpsc::channel();
        let builder =
            builder().tls(tls).trusted_proxy("127.0.0.0/8").proxy_header(ProxyHeader::ProxyProtocol);
        let relay = builder
            .admission(move |applicant| {
                asked.send(applicant.address.to_string()).unwrap();
                async { Verdict::admit() }
            })
            .start()
            .unwrap();
        let ignored = "X-Forwarded-For: 192.0.2.9\r\n";
        let mut joined = log_in(&relay, &[], VERSION_2, ignored);
        let mut split = log_in(&relay, &VERSION_2.chunks(1).collect::<Vec<_>>(), b"", ignored);
        joined.pass(&mut split, b"hello");
        assert_eq!(applicants.try_iter().collect::<Vec<_>>(), ["203.0.113.7:258"; 2]);
        let listed: Vec<_> =
            relay.sessions().clients.iter().map(|client| client.address.to_string()).collect();
        assert_eq!(listed, ["203.0.113.7:258"; 2]);
    }
}

#[test]
fn a_forwarding_header_counts_only_from_a_trusted_range() {
    for (range, seen) in [("127.0.0.1", "203.0.113.7"), ("10.0.0.0/8", "127.0.0.1")] {
        let relay = builder()
            .admit_anyone(true)
            .trusted_proxy(range)
            .proxy_header(ProxyHeader::Forwarded)
            .start()
            .unwrap();
        let _client = log_in(&relay, &[], b"", "Forwarded: for=203.0.113.7\r\nX-Real-IP: 192.0.2.9\r\n");
        assert_eq!(relay.sessions().clients[0].address.ip().to_string(), seen);
    }
}
