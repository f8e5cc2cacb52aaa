//! Options are observed through `derp-map`, which opens no port.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::rig::{Home, fails, succeeds};

const MAP: &str = "derp-map --format tailscale";

/// The hostname, the DERP port and the STUN port.
fn entry(command: &mut Command) -> Value {
    let map: Value = serde_json::from_str(&succeeds(command)).unwrap();
    ["HostName", "DERPPort", "STUNPort"].map(|name| map["Regions"]["900"]["Nodes"][0][name].clone()).into()
}

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

#[test]
fn a_hostname_makes_the_defaults_public() {
    let home = Home::new();
    drop(crate::rig::start(&mut home.relayd(crate::rig::LOCAL)));
    assert_eq!(entry(&mut home.relayd(MAP)), json!(["127.0.0.1", 3340, 3478]));
    assert_eq!(entry(home.relayd(MAP).args(["--hostname", "192.0.2.1"])), json!(["192.0.2.1", 443, 3478]));
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let home = Home::new();
    home.write("relayd.toml", "tls = 'off'\nhostname = 'file.test'\nstun = ':1'");
    let run = |arguments: &str, stun| {
        entry(home.relayd(arguments).env("RELAYD_CONFIG", "relayd.toml").env("RELAYD_STUN", stun))
    };
    assert_eq!(run(MAP, ""), json!(["file.test", 443, 1]));
    assert_eq!(run(MAP, ":2"), json!(["file.test", 443, 2]));
    assert_eq!(run(&format!("{MAP} --stun :3"), ":2"), json!(["file.test", 443, 3]));
    assert_eq!(run(&format!("--stun off {MAP}"), ":2"), json!(["file.test", 443, -1]));
}

#[test]
fn a_file_works_as_editors_save_it() {
    let home = Home::new();
    let text = "\u{feff}# é\r\nTLS = \"Off\"\r\nhostname = \" a.test \"\r\npeer_relay = 'off'\r\nshards = 2\r\nadvertise = []";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    for content in [text.into(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        home.write("relayd.toml", content);
        assert_eq!(entry(home.relayd(MAP).args(["--config", "relayd.toml"])), json!(["a.test", 443, 3478]));
    }
}

#[test]
fn a_wrong_line_is_named_with_its_fix() {
    let home = Home::new();
    for (line, fix) in [
        ("hostnmae = 'a'", "nearest is \"hostname\""),
        ("[peer-rely]", "nearest is \"peer-relay\""),
        ("listen = 443", "write :443"),
        ("listen = [':1']", "takes no array"),
        ("tls = 'on'", "self-signed, acme, files, off"),
        ("shards = 0", "1.."),
        ("state-dir = ''", "not empty"),
        ("hostname = a.test", "key = \"value\""),
        ("hostname =\u{a0}'a.test'", "U+00A0"),
        ("log_level = 'info'", "set twice"),
        ("admin-token = 'sesame'", "admin-token-file"),
        ("config = 'other.toml'", "cannot name another"),
    ] {
        home.write("relayd.toml", format!("log-level = 'warn'\r\n\r\n{line}\r\n"));
        let message =
            fails(&mut home.relayd("derp-map --config relayd.toml"), 2, &["relayd.toml, line 3", fix]);
        assert!(!message.contains("sesame"));
    }
}

#[test]
fn a_wrong_flag_or_variable_is_named() {
    let home = Home::new();
    fails(&mut home.relayd("derp-map --hostnam a"), 2, &["--hostname"]);
    fails(&mut home.relayd("derp-map --hostname a.test:443"), 2, &["no scheme, port"]);
    fails(&mut home.relayd("derp-map --cert a.pem"), 2, &["--key"]);
    fails(&mut home.relayd("derp-map --config missing.toml"), 2, &["missing.toml"]);
    fails(&mut home.relayd("derp-map --config /dev/zero"), 2, &["larger than"]);
    fails(home.relayd("derp-map").env("RELAYD_IO", "kqueue"), 2, &["RELAYD_IO", "auto, uring, epoll"]);
    fails(home.relayd("derp-map").env("RELAYD_STATEDIR", "x"), 1, &["did you mean RELAYD_STATE_DIR"]);
}

#[test]
fn every_example_loads() {
    let examples: Vec<_> =
        fs::read_dir(repository().join("config")).unwrap().map(|file| file.unwrap().path()).collect();
    let examples: Vec<_> =
        examples.iter().filter(|path| path.extension().is_some_and(|end| end == "toml")).collect();
    assert!(!examples.is_empty());
    for example in examples {
        assert!(
            entry(Home::new().relayd(MAP).args(["--tls", "off", "--config"]).arg(example))[0].is_string()
        );
    }
}

#[test]
fn the_manual_and_the_full_example_list_every_option() {
    let read = |path| fs::read_to_string(repository().join(path)).unwrap();
    let (manual, example) = (read("docs/configuration.md"), read("config/relayd.toml"));
    let help = succeeds(&mut Home::new().relayd("--help"));
    let variables = help.split("[env: RELAYD_").skip(1).filter_map(|rest| rest.split(']').next());
    let keys: Vec<_> = variables.map(|name| name.to_lowercase().replace('_', "-")).collect();
    assert!(keys.contains(&"peer-relay".to_owned()));
    for key in keys {
        assert!(manual.contains(&format!("| `--{key}")), "{key}");
        assert!(key == "config" || example.contains(&format!("#{key} = ")), "{key}");
    }
}
