//! derper's files, ACME without an authority, and the plain-HTTP listener.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use relayd::{Acme, Builder, ErrorKind, Relay, Tls};
use relayd_common::limits::certificate::HTTP_CONNECTIONS;
use tempfile::tempdir;

use crate::support::derp::{Client, builder};
use crate::support::udp::wait_until;

fn pin(relay: &Relay) -> Option<String> {
    relay.derp_map().unwrap().pin().map(str::to_owned)
}

fn manual(directory: &Path) -> Builder {
    let (cert, key) = (directory.join("127.0.0.1.crt"), directory.join("127.0.0.1.key"));
    builder().tls(Tls::FilesOrSelfSigned { cert, key })
}

fn ask(relay: &Relay, request: &str) -> String {
    let (mut socket, mut reply) =
        (TcpStream::connect(relay.addresses().http.unwrap()).unwrap(), String::new());
    socket.write_all(format!("{request}\r\nHost: relay.test:80\r\n\r\n").as_bytes()).unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply
}

#[test]
fn derpers_files_are_made_once_and_nothing_else_is_stored() {
    let parent = tempdir().unwrap();
    let directory = parent.path().join("derper");
    let start = || manual(&directory).derper_key_file(directory.join("derper.key")).start().unwrap();
    let [first, second] = [start(), start()].map(|relay| (relay.key(), pin(&relay).unwrap()));
    assert_eq!(first, second);
    let mode = |name| fs::metadata(directory.join(name)).unwrap().mode() & 0o777;
    assert_eq!(["derper.key", "127.0.0.1.key", "127.0.0.1.crt"].map(mode), [0o600, 0o600, 0o644]);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 3);
}

#[test]
fn a_key_file_is_read_as_go_reads_it_and_a_damaged_one_is_left_alone() {
    const SECRET: &str = "77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a";
    let directory = tempdir().unwrap();
    let file = directory.path().join("derper.key");
    fs::write(&file, format!(r#"{{"Other": 1, "privatekey": "privkey:{SECRET}"}}"#)).unwrap();
    assert!(
        builder().derper_key_file(&file).start().unwrap().key().to_string().starts_with("nodekey:8520f009")
    );
    for damaged in ["", "{}", &format!(r#"{{"PrivateKey": "{SECRET}"}}"#)] {
        fs::write(&file, damaged).unwrap();
        let message = builder().derper_key_file(&file).start().unwrap_err().to_string();
        assert!(message.contains("derper.key is damaged") && !message.contains(SECRET), "{message}");
        assert_eq!(fs::read_to_string(&file).unwrap(), damaged);
    }
}

#[test]
fn changed_files_are_served_without_dropping_a_client() {
    let (live, next) = (tempdir().unwrap(), tempdir().unwrap());
    let [relay, other] = [&live, &next].map(|directory| manual(directory.path()).start().unwrap());
    let mut early = Client::log_in(&relay);
    for name in ["127.0.0.1.crt", "127.0.0.1.key"] {
        fs::copy(next.path().join(name), live.path().join(name)).unwrap();
    }
    wait_until("the new certificate", || pin(&relay) == pin(&other));
    early.pass(&mut Client::log_in(&relay), b"still here");
    assert!(relay.stats().certificate_days_left.unwrap() > 365.0);
}

#[test]
fn acme_checks_its_settings_and_starts_while_the_authority_is_silent() {
    let (state, keys, silent) =
        (tempdir().unwrap(), tempdir().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
    manual(keys.path()).start().unwrap();
    let acme = Acme::new()
        .directory(format!("https://{}/directory", silent.local_addr().unwrap()))
        .directory_ca(keys.path().join("127.0.0.1.crt"));
    let with = |acme: Acme| {
        builder().admit_anyone(true).hostname("relay.test").state_dir(state.path()).tls(Tls::Acme(acme))
    };
    for (wrong, cause) in [
        (builder().state_dir(state.path()).tls(Tls::Acme(acme.clone())), "needs a hostname"),
        (
            builder().admit_anyone(true).hostname("relay.test").tls(Tls::Acme(acme.clone())),
            "needs a state directory",
        ),
        (with(acme.clone().directory("http://127.0.0.1:1/directory")), "not a URL such as https://"),
        (with(acme.clone().directory_ca(keys.path().join("absent"))), "absent"),
        (with(acme.clone().external_account("id", "secret!")), "not base64"),
    ] {
        let error = wrong.start().unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(cause), "{error}");
    }
    assert!(!format!("{:?}", acme.clone().external_account("id", "secret")).contains("secret"));
    let relay = with(acme).start().unwrap();
    assert_eq!((pin(&relay), relay.stats().certificate_days_left), (None, Some(0.0)));
}

#[test]
fn plain_http_redirects_and_is_not_blocked_by_idle_connections() {
    let relay = builder().tls(Tls::SelfSigned).http("127.0.0.1:0".parse().unwrap()).start().unwrap();
    let connect = |_| TcpStream::connect(relay.addresses().http.unwrap()).unwrap();
    let _idle: Vec<_> = (0..HTTP_CONNECTIONS).map(connect).collect();
    let moved = format!("https://relay.test:{}/derp?a\r\n", relay.addresses().derp.unwrap().port());
    for (request, wanted) in [
        ("GET /generate_204 HTTP/1.1\r\nX-Tailscale-Challenge: ts_1", "response ts_1"),
        ("GET /derp?a HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: DERP", &moved),
        ("POST / HTTP/1.1", "400 Bad Request"),
        ("GET /.well-known/acme-challenge/token HTTP/1.1", "404 Not Found"),
    ] {
        let reply = ask(&relay, request);
        assert!(reply.contains(wanted), "{request}: {reply}");
    }
}

#[test]
fn a_certificate_from_memory_is_served_and_a_reload_replaces_it() {
    let [(first, first_pin), (second, second_pin)] = [(); 2].map(|()| {
        let directory = tempdir().unwrap();
        let pin = pin(&manual(directory.path()).start().unwrap());
        let [chain, key] = ["127.0.0.1.crt", "127.0.0.1.key"]
            .map(|name| fs::read_to_string(directory.path().join(name)).unwrap());
        (Tls::Pem(relayd::Pem::new(chain, key)), pin)
    });
    assert!(!format!("{first:?}").contains("KEY"));
    let relay = builder().tls(first).start().unwrap();
    let mut early = Client::log_in(&relay);
    assert!(relay.reconfigure(builder().tls(Tls::Pem(relayd::Pem::new("", "")))).is_err());
    assert_eq!(pin(&relay), first_pin);
    assert!(relay.reconfigure(builder().tls(second)).unwrap().needs_restart.is_empty());
    assert_eq!(pin(&relay), second_pin);
    early.pass(&mut Client::log_in(&relay), b"still here");
}
