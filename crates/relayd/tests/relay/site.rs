//! The home page, bootstrap DNS, derper's metrics and the write timeout.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use relayd::{Builder, ErrorKind, Home, Relay, Tls};

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

fn start(configure: impl FnOnce(Builder) -> Builder) -> Relay {
    configure(builder().tls(Tls::Off)).start().unwrap()
}

/// The status, the head and the body.
fn get(relay: &Relay, target: &str, headers: &str) -> (u16, String, String) {
    let mut stream = TcpStream::connect(relay.addresses().derp.unwrap()).unwrap();
    stream.write_all(format!("GET {target} HTTP/1.1\r\nHost: a.test\r\n{headers}\r\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    let (head, body) = answer.split_once("\r\n\r\n").unwrap();
    (head[9..12].parse().unwrap(), head.to_owned(), body.to_owned())
}

fn varz_has(relay: &Relay, line: &str) -> bool {
    get(relay, "/debug/varz", "").2.lines().any(|found| found == line)
}

#[test]
fn the_home_page_is_as_chosen() {
    let (status, _, body) = get(&start(|relay| relay.home(Home::Blank)), "/", "");
    assert_eq!((status, body.as_str()), (200, ""));
    let (status, head, _) =
        get(&start(|relay| relay.home(Home::Redirect("https://b.test/x".into()))), "/", "");
    assert!(status == 302 && head.contains("location: https://b.test/x\r\n"), "{head}");
}

#[test]
fn wrong_settings_are_named() {
    for (wrong, phrase) in [
        (builder().home(Home::Redirect("javascript:1".into())), "https:// URL"),
        (builder().home(Home::Redirect("https://a.test/\r\nX: y".into())), "https:// URL"),
        (builder().bootstrap_dns("https://a.test"), "no scheme"),
        (builder().unpublished_bootstrap_dns("a.test/"), "no scheme"),
        (builder().varz(true).varz_allow("10.0.0.0/33"), "10.0.0.0/8"),
        (builder().varz_allow("10.0.0.0/8"), "need varz"),
    ] {
        let error = wrong.start().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(phrase), "{error}");
    }
}

#[test]
fn a_retired_relay_refuses_derp_and_serves_bootstrap_dns() {
    let relay = start(|relay| relay.retired(true).bootstrap_dns("localhost"));
    assert_eq!(get(&relay, "/derp", "Upgrade: DERP\r\n").0, 404);
    wait_until("the lookup", || get(&relay, "/bootstrap-dns", "").2.contains("\"127.0.0.1\""));
}

#[test]
fn an_unpublished_name_goes_only_to_those_who_ask() {
    let relay = start(|relay| relay.varz(true).unpublished_bootstrap_dns("localhost"));
    wait_until("the lookup", || get(&relay, "/bootstrap-dns?q=local%68ost", "").2.contains("\"127.0.0.1\""));
    for target in ["/bootstrap-dns", "/bootstrap-dns?q=other.test"] {
        assert_eq!(get(&relay, target, "").2, "{}");
    }
    assert!(varz_has(&relay, "bootstrap_dns_unpublished_hits 1"));
}

#[test]
fn varz_is_off_by_default_and_needs_its_key_through_a_proxy() {
    assert_eq!(get(&start(|relay| relay), "/debug/varz", "").0, 404);
    let key = tempfile::NamedTempFile::new().unwrap();
    let relay = start(|relay| relay.varz(true).varz_key_file(key.path()));
    let proxied = |query| get(&relay, &format!("/debug/varz{query}"), "X-Forwarded-For: 127.0.0.1\r\n").0;
    assert_eq!(get(&relay, "/debug/varz", "").0, 200);
    assert_eq!(["", "?debugkey=", "?debugkey=a%2Bb"].map(proxied), [403; 3]);
    std::fs::write(&key, "a+b\n").unwrap();
    assert_eq!(["?debugkey=a", "?debugkey=a%2Bb"].map(proxied), [403, 200]);
}

#[test]
fn a_client_that_stops_reading_is_closed_after_the_write_timeout() {
    let relay = start(|relay| relay.varz(true).tcp_write_timeout(Duration::from_millis(1)));
    let (mut sender, stuck) = (Client::log_in(&relay), Client::log_in(&relay));
    wait_until("the close", || {
        sender.send(stuck.key, &[0; 60_000]);
        relay.stats().closed("write_stalled") == 1
    });
    assert!(varz_has(&relay, "derp_sclient_write_timeouts 1"));
}
