use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::rig::{Home, LOCAL, fails, start, succeeds};

fn init(home: &Home, arguments: &str) -> Command {
    home.relayd(&format!("init --config etc/relayd.toml --state-dir state {arguments}"))
}

fn read(home: &Home, name: &str) -> String {
    fs::read_to_string(home.path(name)).unwrap()
}

#[cfg(feature = "tailnet")]
#[test]
fn a_second_run_changes_only_what_it_is_told_to() {
    let home = Home::new();
    home.write("key.txt", "\u{feff}tskey-auth-first\r\n");
    home.write("etc/relayd.toml", "# Mine.\nShards = 1\n\n[[limit]]\nwho = 'nas'\nrate = '1MB'\n");
    let printed = succeeds(&mut init(&home, "--hostname 203.0.113.7 --auth-key-file key.txt"));
    assert!(printed.contains("\"derpMap\"") && !printed.contains("tskey"), "{printed}");
    let files = || ["etc/relayd.toml", "etc/auth-key", "state/self-signed.pem"].map(|name| read(&home, name));
    let first = files();
    assert!(first[0].contains("# Mine.\nShards = 1\n") && first[1] == "tskey-auth-first\n", "{first:?}");
    let mode = |name| fs::metadata(home.path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(["etc/auth-key", "state", "state/derp.key"].map(mode), [0o600, 0o700, 0o600]);

    assert_eq!(succeeds(&mut init(&home, "")), printed);
    fails(&mut init(&home, "--hostname 203.0.113.8"), 2, &["another hostname", "--force"]);
    home.write("key.txt", "tskey-auth-second");
    fails(&mut init(&home, "--auth-key-file key.txt"), 2, &["another auth key"]);
    fails(&mut init(&home, "--force --auth-key-file key.txt --region-id 0"), 2, &["region-id"]);
    assert_eq!(files(), first);

    assert!(succeeds(&mut init(&home, "--force --hostname 203.0.113.8")).contains("203.0.113.8"));
    assert_eq!(files()[1..], first[1..]);
}

#[cfg(feature = "tailnet")]
#[test]
fn it_leaves_no_password_readable_and_no_relay_open() {
    let home = Home::new();
    succeeds(&mut init(&home, "--hostname 203.0.113.7 --admit-anyone=false"));
    assert!(read(&home, "etc/relayd.toml").contains("control-url"));
    succeeds(&mut init(&home, "--verify-url https://ann:secret@verifier.test/"));
    assert_eq!(fs::metadata(home.path("etc/relayd.toml")).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_hub_and_a_forwarder_serve_nothing_else() {
    let home = Home::new();
    let members = format!("--wireguard-peer nas={0}E= --wireguard-peer {0}I=", "B".repeat(42));
    let services = format!("--wireguard-hub :51820 {members} --wireguard-forward :443=192.0.2.9:51820");
    let printed = succeeds(&mut init(&home, &format!("--hostname 2001:db8::7 {services}")));
    assert!(printed.contains(": UDP 51820 (hub), UDP 443 (forward)\n"), "{printed}");
    assert!(["]:51820\n", "]:443\n"].iter().all(|port| printed.contains(&format!("= [2001:db8::7{port}"))));
    assert!(read(&home, "etc/relayd.toml").contains("listen = \"off\""));
    succeeds(&mut home.relayd("check etc/relayd.toml"));
}

#[test]
fn the_map_says_what_the_options_say() {
    let home = Home::new();
    let options = "--hostname 203.0.113.7 --public-ip 2001:db8::7 --region-id 901 --region-code fra \
                   --region-name Frankfurt --public-derp-port 8443 --public-stun-port 3479";
    let (_relay, summary) = start(&mut home.relayd(&format!("{LOCAL} {options} --admit-anyone")));
    let lines = [
        "  901:\n",
        "regioncode: \"fra\"",
        "regionname: \"Frankfurt\"",
        "name: \"901-203.0.113.7-8443\"",
        "ipv6: \"2001:db8::7\"",
        "derpport: 8443",
        "stunport: 3479",
    ];
    assert!(lines.iter().all(|line| summary.contains(line)), "{summary}");
    fails(&mut home.relayd("derp-map --hostname 203.0.113.7 --public-ip 203.0.113.8"), 2, &["each family"]);
}

#[test]
fn a_file_of_keys_gets_the_tunnels_line_and_no_word_of_headscale() {
    let home = Home::new();
    home.write("keys", "");
    let steps = succeeds(&mut init(&home, "--hostname 2001:db8::7 --listen :8443 --allow-keys-file keys"));
    assert!(steps.contains("relayd tunnel https://[2001:db8::7]:8443 --pin sha256-raw:"), "{steps}");
    assert!(!steps.contains("Headscale"), "{steps}");
    let steps = succeeds(&mut init(&home, "--listen off --force"));
    assert!(steps.contains("does nothing while DERP is off") && !steps.contains("relayd tunnel"), "{steps}");
}

#[test]
fn a_rotation_says_what_it_lacks() {
    let home = Home::new();
    home.write("keys", "");
    succeeds(&mut init(&home, "--hostname relay.test --allow-keys-file keys --admin 127.0.0.79:1"));
    let rotate = |arguments| home.relayd(&format!("rotate --config etc/relayd.toml {arguments}"));
    fails(&mut rotate("--finish"), 2, &["no rotation"]);
    fails(&mut rotate(""), 2, &["another DNS name", "public-ip"]);
    fails(&mut rotate("--server-name relay.test"), 2, &["another than"]);
    let entry = succeeds(&mut rotate("--server-name next.test"));
    assert!(entry.contains("hostname: \"next.test\""), "{entry}");
    assert_eq!(succeeds(&mut rotate("--server-name next.test")), entry);
    fails(&mut rotate("--server-name third.test"), 2, &["under way"]);
    let [current, previous] =
        ["", "previous."].map(|age| home.path(&format!("state/{age}self-signed.relay.test.pem")));
    fs::rename(&current, home.path("elsewhere")).unwrap();
    std::os::unix::fs::symlink(home.path("elsewhere"), &current).unwrap();
    succeeds(&mut rotate("--finish"));
    assert!(previous.is_symlink(), "root must not copy what a link leads to");
    assert!(succeeds(&mut home.relayd("derp-map --config etc/relayd.toml")).contains(&entry));
}
