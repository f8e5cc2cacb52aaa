use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::thread;
use std::time::Duration;

use relayd::Relay;

use crate::rig::{Home, LOCAL, Process, eventually, fails, field, start, succeeds};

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

    // Loopback takes a proxy only from the flag.
    drop((Tunnel::start(tunnel().env("HTTPS_PROXY", &url)), await_logins(1)));
    assert!(proxy.accept().is_err());
    let mut elsewhere = home.relayd(&format!("tunnel https://0.0.0.0:1 --key a --peer {b}=127.0.0.1:0"));
    elsewhere.args(["--pin", relay.derp_map().unwrap().pin().unwrap()]);
    for (logins, asked_for, command) in [
        (2, "0.0.0.0:1".to_owned(), elsewhere.env("HTTPS_PROXY", &url)),
        (3, target.to_string(), tunnel().args(["--http-proxy", &url])),
    ] {
        let _tunnel = Tunnel::start(command);
        let (mut near, _) = eventually(|| proxy.accept().ok());
        let lines = BufReader::new(&near).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        assert_eq!(head[0], format!("CONNECT {asked_for} HTTP/1.1"));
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

fn config(relay: &Relay, key_file: &str, rest: &str) -> String {
    let (address, map) = (relay.addresses().derp.unwrap(), relay.derp_map().unwrap());
    format!(
        "\u{feff}key = '../{key_file}'\r\n[[relay]]\r\nurl = 'https://{address}'\r\npin = '{}'\r\n{rest}",
        map.pin().unwrap()
    )
}

fn status(home: &Home, config: &str) -> serde_json::Value {
    serde_json::from_str(&succeeds(&mut home.relayd(&format!("tunnel status --json --config {config}"))))
        .unwrap()
}

#[test]
fn a_reload_adds_a_peer_without_a_new_login_and_a_wrong_file_changes_nothing() {
    let (home, relay) = (Home::new(), relay());
    let [a, b, c] = ["a", "b", "c"].map(|file| keygen(&home, file));
    let peer = |name, key| format!("[[peer]]\nname = '{name}'\nkey = '{key}'\nlocal = '127.0.0.1:0'\n");
    let (server, client) = (application(), application());
    home.write("etc/a.toml", config(&relay, "a", &peer("bee", &b)));
    fails(&mut home.relayd("tunnel status --config etc/a.toml"), 1, &["no tunnel runs"]);
    let host = Tunnel::start(&mut home.relayd("tunnel --config etc/a.toml"));
    fails(&mut command(&home, &relay, "a", &[&b]), 1, &["another tunnel runs with this key"]);
    let _far = Tunnel::start(
        command(&home, &relay, "c", &[&a]).arg(format!("--to={}", server.local_addr().unwrap())),
    );

    home.write("etc/a.toml", config(&relay, "a", "http-proxy = 'me:sesame@proxy'"));
    assert!(
        !fails(&mut home.relayd("tunnel reload --key a"), 1, &["line 5", "http-proxy"]).contains("sesame")
    );
    home.write("etc/a.toml", config(&relay, "a", &(peer("bee", &b) + &peer("Sea", &c))));
    host.process.signal("HUP");
    let added = eventually(|| status(&home, "etc/a.toml")["peers"][1]["local"].as_str()?.parse().ok());
    pass(&client, added, &server, b"to the new peer");

    let peers = &status(&home, "etc/a.toml")["peers"];
    assert_eq!((&peers[0]["local"], &peers[1]["path"]), (&host.port(&b).to_string().into(), &"tls".into()));
    assert!(
        peers[1]["sent"].as_u64() > Some(0)
            && succeeds(&mut home.relayd("tunnel status --key a")).contains("  sea ")
    );
    assert_eq!(relay.stats().derp_logins, 2);
}

/// A tunnel that offers the listener's port to `b`, and the address at which `b` reaches it.
fn forwarded(home: &Home, relay: &Relay, listener: &TcpListener) -> ([Process; 2], SocketAddr) {
    let ([a, b], port) = (["a", "b"].map(|file| keygen(home, file)), listener.local_addr().unwrap().port());
    let offer =
        Tunnel::start(command(home, relay, "a", &[]).args(["offer", &port.to_string(), "--allow", &b]));
    let mut reach =
        Process(command(home, relay, "b", &[]).args(["reach", &a, "--listen", "0"]).spawn().unwrap());
    let mut lines = BufReader::new(reach.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let address = lines.find_map(|line| line.strip_prefix("listening on ")?.parse().ok()).unwrap();
    ([offer.process, reach], address)
}

#[test]
fn a_forwarded_port_pushes_back_and_passes_each_end_and_a_reset_on() {
    let (home, relay, listener) = (Home::new(), relay(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_tunnels, address) = forwarded(&home, &relay, &listener);
    let connect = || (TcpStream::connect(address).unwrap(), listener.accept().unwrap().0);

    let (mut near, mut far) = connect();
    near.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    let mut written = 0;
    while let Ok(length) = near.write(&[7; 1 << 16]) {
        written += length as u64;
        assert!(written < 200 << 20, "nothing pushes back");
    }
    near.shutdown(Shutdown::Write).unwrap();
    // The connection that is stuck holds up no other.
    let (mut second, mut other) = connect();
    other.write_all(b"first").unwrap();
    other.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(&second).unwrap(), "first");
    second.write_all(b"still open").unwrap();
    other.read_exact(&mut [0; 10]).unwrap();

    assert_eq!(io::copy(&mut far, &mut io::sink()).unwrap(), written);
    far.write_all(b"after the end").unwrap();
    drop(far);
    assert_eq!(io::read_to_string(near).unwrap(), "after the end");

    let (near, far) = connect();
    socket2::SockRef::from(&far).set_linger(Some(Duration::ZERO)).unwrap();
    drop(far);
    assert_eq!(io::read_to_string(near).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn standard_streams_reach_a_port_and_a_refusal_says_why() {
    let (home, relay, listener) = (Home::new(), relay(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (_tunnels, _) = forwarded(&home, &relay, &listener);
    let (a, port) = (keygen(&home, "a"), listener.local_addr().unwrap().port());
    let reach = |target: &str| {
        let mut command = command(&home, &relay, "b", &[]);
        command.args(["reach", target]).stdin(std::process::Stdio::piped());
        command
    };
    let mut process = Process(reach(&format!("{a}:{port}")).spawn().unwrap());
    let mut far = listener.accept().unwrap().0;
    far.write_all(b"no newline").unwrap();
    far.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(process.0.stdout.take().unwrap()).unwrap(), "no newline");
    process.0.stdin.take().unwrap().write_all(b"the reply").unwrap();
    assert_eq!(io::read_to_string(far).unwrap(), "the reply");
    assert_eq!(process.finish().0, Some(0));

    fails(&mut reach(&format!("{a}:1")), 1, &["refused", &format!("[{port}]")]);
    fails(&mut reach("nobody"), 1, &["no peer is called nobody"]);
    drop(listener);
    fails(&mut reach(&a), 1, &["nothing answers at port"]);
}

#[test]
fn invited_hosts_join_once_learn_of_each_other_and_can_be_removed() {
    let home = Home::new();
    let (_relay, summary) = start(&mut home.relayd(&format!("{LOCAL} --invitations --peer-relay off")));
    let admin = |line: &str| home.relayd(&format!("invite {line} --admin {}", field(&summary, "admin")));
    let invite = |name| succeeds(&mut admin(name)).split_whitespace().last().unwrap().to_owned();
    let join = |invitation: &str, host: &str| {
        home.relayd(&format!("tunnel join {invitation} --config {host}/tunnel.toml"))
    };
    let (first, second) = (invite("Home"), invite("laptop"));

    fails(&mut join(&first[..first.len() - 3], "home"), 2, &["cut short"]);
    assert!(succeeds(&mut join(&first, "home")).contains("home, at 10.77.0.1"));
    fails(&mut join(&first, "thief"), 1, &["open invitation"]);
    fails(&mut join(&second, "home"), 2, &["left unused"]);
    // The usual ports may be taken, and this host has no namespace of its own.
    let (file, port) = (home.path("home/tunnel.toml"), application().local_addr().unwrap().port() - 2);
    fs::write(&file, fs::read_to_string(&file).unwrap().replace("27700", &port.to_string())).unwrap();
    let _running = Tunnel::start(home.relayd("tunnel --config home/tunnel.toml").env("PATH", ""));

    // A join that stops after the invitation is spent goes on where it stopped.
    fails(join(&second, "laptop").args(["--exit", "office"]), 2, &["no other member is called"]);
    succeeds(join(&second, "laptop").args(["--exit", "home"]));
    let wg_quick = fs::read_to_string(home.path("laptop/relayd0.conf")).unwrap();
    assert!(
        wg_quick.contains("rule add to 127.0.0.1 ") && wg_quick.contains("AllowedIPs = 0.0.0.0/0"),
        "{wg_quick}"
    );
    assert_eq!(fs::metadata(home.path("laptop/relayd0.conf")).unwrap().permissions().mode() & 0o777, 0o600);
    eventually(|| (status(&home, "home/tunnel.toml")["peers"][0]["name"] == "laptop").then_some(()));
    assert!(
        fs::read_to_string(home.path("home/relayd0.peers")).unwrap().contains("AllowedIPs = 10.77.0.2/32")
    );

    fails(&mut admin("home"), 1, &["has joined already"]);
    succeeds(&mut admin("home --revoke"));
    eventually(|| {
        status(&home, "home/tunnel.toml")["relays"][0]["problem"].as_str()?.contains("private").then_some(())
    });
    let listed = succeeds(&mut admin(""));
    assert!(listed.contains("laptop  10.77.0.2  joined") && !listed.contains("home"), "{listed}");
}
