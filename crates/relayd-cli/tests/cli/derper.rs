//! `relayd derper`. Every command line here serves on loopback without ACME, or stops before it serves.

use crate::rig::{Home, exchange, fails, field, start, status_of, succeeds};

const PLAIN: &str = "derper -a 127.0.0.1:0 -stun-port 0 -c keys/derper.key";

#[test]
fn it_keeps_its_key_in_derpers_file_and_writes_nothing_else() {
    let home = Home::new();
    let keys = [(); 2].map(|()| {
        let (_relay, summary) = start(&mut home.relayd(PLAIN));
        assert_eq!(status_of(field(&summary, "DERP"), "/debug/varz", ""), 200);
        field(&summary, "server key").to_owned()
    });
    assert_eq!(keys[0], keys[1]);
    assert_eq!(std::fs::read_dir(home.path(".")).unwrap().count(), 1);
}

#[test]
fn what_has_no_effect_is_named() {
    let home = Home::new();
    let line =
        format!("{PLAIN} -socket s -certdir d -http-port 81 -accept-connection-limit 5 -stun false -dev");
    let (relay, _) = start(home.relayd(&line).env("TS_DEBUG_VERBOSE_DROPS", "1"));
    relay.signal("TERM");
    let (code, _, log) = relay.finish();
    assert_eq!(code, Some(0));
    for name in ["-socket", "-certdir", "-http-port", "-accept-connection-limit", "TS_DEBUG_VERBOSE_DROPS"] {
        assert!(log.contains(&format!("{name} has no effect")), "{name}: {log}");
    }
    assert!(log.contains("argument 16 is no flag"), "{log}");
}

#[test]
fn what_cannot_be_done_is_refused_by_name() {
    let home = Home::new();
    for (flags, phrase) in [
        ("-secrets-url=x", "-secrets-url is for setec"),
        ("-admin :1", "no flag \"-admin\""),
        ("-home nowhere", "-home"),
        ("-mesh-psk-file= -mesh-with 127.0.0.1:1", "-mesh-psk-file"),
        ("-mesh-psk-file missing.key", "missing.key"),
        ("-rate-config missing.json", "missing.json"),
    ] {
        fails(&mut home.relayd(&format!("{PLAIN} {flags}")), 2, &[phrase]);
    }
    home.write("keys/derp-mesh.key", "not a key");
    fails(&mut home.relayd(PLAIN), 2, &["64 hexadecimal digits"]);
}

#[test]
fn help_and_version_serve_nothing() {
    let home = Home::new();
    assert!(succeeds(&mut home.relayd("derper -h")).contains("-verify-clients"));
    assert!(succeeds(&mut home.relayd("derper --version")).starts_with("relayd "));
    assert!(succeeds(&mut home.relayd("--help")).contains("derper"));
}

#[test]
fn the_pages_have_native_flags() {
    let flags =
        "--tls off --home https://a.test/ --varz --retired --tcp-keepalive 10m --tcp-user-timeout 15s";
    let home = Home::new();
    let (_relay, summary) = start(&mut home.relayd(&format!("{} {flags}", crate::rig::LOCAL)));
    let address = field(&summary, "DERP");
    assert!(exchange(address, "GET / HTTP/1.0\r\n\r\n").contains("location: https://a.test/"));
    assert_eq!(["/debug/varz", "/derp"].map(|path| status_of(address, path, "")), [200, 404]);
}
