use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use relayd::Relay;

use crate::rig::{Home, Process, eventually, fails, succeeds};

const WIREGUARD_KEY: &str = "AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQE=";

fn keygen(home: &Home, file: &str) -> String {
    succeeds(&mut home.relayd(&format!("keygen {file}"))).trim().to_owned()
}

fn relay() -> Relay {
    Relay::builder().derp("127.0.0.1:0".parse().unwrap()).shards(1).start().unwrap()
}

fn command(home: &Home, relay: &Relay, key_file: &str, peers: &[&str]) -> Command {
    let (address, map) = (relay.addresses().derp.unwrap(), relay.derp_map().unwrap());
    let mut command =
        home.relayd(&format!("tunnel https://{address} --key {key_file} --pin {}", map.pin().unwrap()));
    command.args(peers.iter().map(|peer| format!("--peer={peer}=127.0.0.1:0")));
    command
}

struct Tunnel {
    process: Process,
    summary: String,
}

impl Tunnel {
    fn start(command: &mut Command) -> Self {
        let mut process = Process(command.spawn().unwrap());
        let lines = BufReader::new(process.0.stdout.take().unwrap()).lines().map(Result::unwrap);
        let summary = lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
        assert!(!summary.is_empty(), "the tunnel ended: {:?}", process.finish());
        Self { process, summary }
    }

    fn port(&self, peer: &str) -> SocketAddr {
        self.summary.split_once(&format!("{peer} at ")).unwrap().1.lines().next().unwrap().parse().unwrap()
    }

    fn await_log(&mut self, phrase: &str, mut provoke: impl FnMut()) {
        let log = BufReader::new(self.process.0.stderr.take().unwrap());
        let phrase = phrase.to_owned();
        let reader = thread::spawn(move || log.lines().any(|line| line.unwrap().contains(&phrase)));
        eventually(|| {
            provoke();
            reader.is_finished().then_some(())
        });
        assert!(reader.join().unwrap());
    }
}

fn application() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    socket
}

/// Sends until the payload arrives, and returns the address that it came from.
fn pass(from: &UdpSocket, port: SocketAddr, to: &UdpSocket, payload: &[u8]) -> SocketAddr {
    let mut buffer = vec![0; 1 << 16];
    eventually(|| {
        from.send_to(payload, port).unwrap();
        loop {
            let (length, source) = to.recv_from(&mut buffer).ok()?;
            assert_ne!(&buffer[..length], b"from a stranger");
            if &buffer[..length] == payload {
                return Some(source);
            }
        }
    })
}

#[test]
fn keygen_makes_a_private_file_and_never_replaces_one() {
    let home = Home::new();
    let public = keygen(&home, "key");
    let private = fs::read_to_string(home.path("key")).unwrap();
    assert_eq!(private.parse::<relayd_client::SecretKey>().unwrap().public_key().to_string(), public);
    assert_eq!(fs::metadata(home.path("key")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(keygen(&home, "key"), public);
    assert_ne!(keygen(&home, "other"), public);

    home.write("wireguard", WIREGUARD_KEY);
    assert!(
        !fails(&mut home.relayd("keygen wireguard"), 2, &["wireguard", "privkey:"]).contains(WIREGUARD_KEY)
    );
    assert_eq!(fs::read_to_string(home.path("wireguard")).unwrap(), WIREGUARD_KEY);
    fails(&mut home.relayd("keygen missing/key"), 1, &["cannot write missing/key"]);
}

#[test]
fn the_relays_options_are_neither_listed_nor_taken() {
    let home = Home::new();
    for asking in ["tunnel --help", "help tunnel"] {
        let help = succeeds(&mut home.relayd(asking));
        assert!(
            help.contains("--peer") && help.contains("--log-level") && !help.contains("--region-id"),
            "{help}"
        );
    }
    let tunnel = "tunnel https://127.0.0.1 --key key --peer peer";
    for line in [format!("{tunnel} --region-id 901"), format!("--region-id 901 {tunnel}")] {
        fails(&mut home.relayd(&line), 2, &["--region-id"]);
    }
}

#[test]
fn each_peer_has_a_port_and_replies_follow_the_last_sender() {
    let (home, relay) = (Home::new(), relay());
    let [a, b, c] = ["a", "b", "c"].map(|file| keygen(&home, file));
    let server = application();
    let to = format!("--to={}", server.local_addr().unwrap());
    let hub = Tunnel::start(command(&home, &relay, "a", &[&b, &c]).arg(to).env("RELAYD_KEY", "the-relay's"));
    for (file, key) in [("b", &b), ("c", &c)] {
        let spoke = Tunnel::start(&mut command(&home, &relay, file, &[&a]));
        for size in [0, 1444, 60_000] {
            let (client, payload) = (application(), file.repeat(size));
            assert_eq!(pass(&client, spoke.port(&a), &server, payload.as_bytes()), hub.port(key));
            assert_eq!(pass(&server, hub.port(key), &client, b"reply"), spoke.port(&a));
        }
    }
    hub.process.signal("TERM");
    let (code, _, log) = hub.process.finish();
    assert!(code == Some(0) && log.contains("unknown_peer=0"), "{log}");
}

#[test]
fn strangers_and_datagrams_with_nowhere_to_go_are_dropped() {
    let (home, relay) = (Home::new(), relay());
    let [a, b, c] = ["a", "b", "c"].map(|file| keygen(&home, file));
    let (server, client) = (application(), application());
    let to = format!("--to={}", server.local_addr().unwrap());
    let mut host = Tunnel::start(command(&home, &relay, "a", &[&b]).arg(to));
    let stranger = Tunnel::start(&mut command(&home, &relay, "c", &[&a]));
    host.await_log(&format!("no --peer names {c}"), || {
        client.send_to(b"from a stranger", stranger.port(&a)).unwrap();
    });

    let mut friend = Tunnel::start(&mut command(&home, &relay, "b", &[&a]));
    friend.await_log("--to says where", || {
        server.send_to(b"too early", host.port(&b)).unwrap();
    });
    pass(&client, friend.port(&a), &server, b"from a friend");
}

#[test]
fn a_proxy_comes_from_the_flag_or_the_environment() {
    let (home, relay) = (Home::new(), relay());
    let [_, b] = ["a", "b"].map(|file| keygen(&home, file));
    let (proxy, target) = (TcpListener::bind("127.0.0.1:0").unwrap(), relay.addresses().derp.unwrap());
    proxy.set_nonblocking(true).unwrap();
    let url = format!("http://{}", proxy.local_addr().unwrap());
    let tunnel = || command(&home, &relay, "a", &[&b]);
    let await_logins = |count| eventually(|| (relay.stats().derp_logins == count).then_some(()));

    drop((Tunnel::start(tunnel().env("HTTPS_PROXY", &url).env("no_proxy", "127.0.0.1")), await_logins(1)));
    assert!(proxy.accept().is_err());
    for (logins, command) in
        [(2, tunnel().env("HTTPS_PROXY", &url)), (3, tunnel().args(["--http-proxy", &url]))]
    {
        let _tunnel = Tunnel::start(command);
        let (mut near, _) = eventually(|| proxy.accept().ok());
        let lines = BufReader::new(&near).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], format!("CONNECT {target} HTTP/1.1"));
        near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
        let far = TcpStream::connect(target).unwrap();
        for (mut from, mut to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
            thread::spawn(move || io::copy(&mut from, &mut to));
        }
        await_logins(logins);
    }
}

#[test]
fn a_mistake_is_named_at_start_and_no_secret_is_repeated() {
    let (home, relay, busy) = (Home::new(), relay(), application());
    let [a, b, c] = ["a", "b", "c"].map(|file| keygen(&home, file));
    let private = fs::read_to_string(home.path("b")).unwrap().trim().to_owned();
    let (url, busy) = (format!("https://{}", relay.addresses().derp.unwrap()), busy.local_addr().unwrap());
    let good = format!("--peer {b}=127.0.0.1:0");
    for (arguments, code, phrase) in [
        (format!("{good} --peer {WIREGUARD_KEY}=127.0.0.1:0"), 2, "--peer number 2: expected \"nodekey:\""),
        (format!("--peer {private}=127.0.0.1:0"), 2, "not a private"),
        (format!("--peer {}=127.0.0.1:0", &b[..70]), 2, "64 hexadecimal digits"),
        (format!("--peer {b}"), 2, "expected KEY=ADDR"),
        (format!("--peer {b}=51821"), 2, "127.0.0.1:51821"),
        (format!("--peer {a}=127.0.0.1:0"), 2, "own key"),
        (format!("{good} {good}"), 2, "give each peer once"),
        (format!("--peer {b}={busy} --peer {c}={busy}"), 2, "a port of its own"),
        (format!("--peer {b}={busy} --to {busy}"), 2, "is also --to"),
        (format!("{good} --to [::1]:{}", busy.port()), 2, "IPv4 for both"),
        (format!("{good} --to 127.0.0.1:0"), 2, "--to needs"),
        (format!("--peer {b}={busy}"), 1, "choose a free port"),
        (format!("{good} --pin abc"), 2, "sha256-raw:"),
        (format!("{good} --ca-file missing.pem"), 2, "missing.pem"),
        (format!("{good} --http-proxy socks5://user:sesame@{busy}"), 2, "proxy"),
        (String::new(), 2, "--peer"),
    ] {
        let message = fails(&mut home.relayd(&format!("tunnel {url} --key a {arguments}")), code, &[phrase]);
        assert!(
            [&private, WIREGUARD_KEY, "sesame"].iter().all(|secret| !message.contains(secret)),
            "{message}"
        );
    }
    fails(&mut home.relayd(&format!("tunnel {url} --key missing {good}")), 2, &["cannot read missing"]);
}
