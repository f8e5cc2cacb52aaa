use std::net::TcpListener;

use crate::rig::{Home, LOCAL, fails, succeeds};

#[test]
fn it_opens_no_port_and_writes_no_file() {
    let (home, taken) = (Home::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let tailnet = if cfg!(feature = "tailnet") { "control-url = 'http://127.0.0.1:1'" } else { "" };
    let listen = taken.local_addr().unwrap();
    let options = "state-dir = 'state'\nderper-key-file = 'derper/key'\nmonthly-quota = '1TB'";
    home.write("relayd.toml", format!("listen = '{listen}'\n{options}\n{tailnet}"));
    assert!(succeeds(&mut home.relayd("check relayd.toml")).starts_with("ok"));
    assert_eq!(std::fs::read_dir(home.path("")).unwrap().count(), 1);
}

#[test]
fn it_says_what_a_start_would_say() {
    let home = Home::new();
    home.write("damaged/derp.key", "privkey:abc");
    home.write("left/tailnet.default.keys.json", "{}");
    home.write("typo.toml", "\u{feff}# mine\r\nrelay_rat = '80Mbit'\r\n");
    home.write("keys", "nodekey:12\n");
    for (arguments, code, phrase) in [
        ("--config typo.toml", 2, "line 2: unknown key \"relay_rat\"; the nearest is \"relay-rate\""),
        ("--state-dir damaged", 1, "derp.key is damaged"),
        ("--state-dir left", 2, "anyone could use DERP"),
        ("--allow-keys-file keys", 2, "keys, line 1"),
        ("--cert none.pem --key none.pem", 1, "cannot read none.pem"),
        ("--tls acme", 2, "ACME needs a hostname"),
        ("--listen 127.0.0.1:1 --admin 127.0.0.1:1", 2, "TCP port 1 is used twice"),
        ("--stun :1 --peer-relay 127.0.0.1:1", 2, "UDP port 1 is used twice"),
        ("--hostname relay.test", 2, "admit-anyone = true"),
        ("--advertise nowhere", 2, "it has no port"),
        ("--udp-buffer 1k", 2, "udp-buffer is 1024 bytes"),
        ("--wireguard-forward 127.0.0.1:0=nowhere", 2, "write HOST:PORT"),
        ("--wireguard-hub 127.0.0.1:0 --wireguard-peer abc", 2, "WireGuard peer 1"),
        ("--mesh-with a.test", 2, "a mesh needs a key"),
        ("--trusted-proxy 10.0.0.1", 2, "needs proxy-header"),
        ("--tls off --ktls on", 2, "ktls is on"),
        ("--tcp-keepalive 10h", 2, "at most 9h"),
        ("--shards 257", 2, "from 1 to 256"),
    ] {
        let [checked, started] = ["check", ""].map(|action| {
            let said = fails(&mut home.relayd(&format!("{LOCAL} {arguments} {action}")), code, &[phrase]);
            said.lines().last().map(str::to_owned)
        });
        assert_eq!(checked, started);
    }
}

#[test]
fn bash_completes_commands_and_flags() {
    let home = Home::new();
    succeeds(
        home.relayd("completions bash").stdout(std::fs::File::create(home.path("relayd.bash")).unwrap()),
    );
    let complete = |word: &str| {
        let script = format!(
            "source relayd.bash; COMP_WORDS=(relayd {word}); COMP_CWORD=1; _relayd relayd {word} relayd; echo ${{COMPREPLY[@]}}"
        );
        let output =
            std::process::Command::new("bash").args(["-c", &script]).current_dir(home.path("")).output();
        String::from_utf8(output.unwrap().stdout).unwrap()
    };
    assert_eq!([complete("doc"), complete("--log-f")], ["doctor\n", "--log-format\n"]);
}
