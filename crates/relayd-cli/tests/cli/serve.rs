use std::net::TcpListener;

use crate::rig::{
    Home, LOCAL, Process, SESAME, eventually, exchange, fails, field, start, status_of, succeeds,
};

#[test]
fn it_says_what_it_serves_and_keeps_its_pin_through_each_signal() {
    let home = Home::new();
    let pins = ["TERM", "INT"].map(|signal| {
        let (relay, summary) = start(home.relayd(LOCAL).args(["--io", "epoll"]));
        assert_eq!(field(&summary, "driver"), "epoll");
        assert_eq!(status_of(field(&summary, "admin"), "/healthz", ""), 200);
        relay.signal(signal);
        assert_eq!(relay.finish().0, Some(0));
        field(&summary, "certname:").to_owned()
    });
    assert_eq!(pins[0], pins[1]);
    assert!(home.path(".local/state/relayd/derp.key").exists());
}

#[test]
fn derp_map_prints_the_same_entry_again() {
    let home = Home::new();
    fails(&mut home.relayd("derp-map"), 1, &["no certificate yet"]);
    let (_relay, summary) = start(&mut home.relayd(LOCAL));
    let (derp, stun) = (field(&summary, "DERP"), field(&summary, "STUN"));
    let map = succeeds(&mut home.relayd(&format!("--listen {derp} derp-map --stun {stun}")));
    assert!(map.starts_with("regions:") && summary.contains(&map), "{summary}{map}");
}

#[test]
fn closed_output_stops_nothing() {
    let home = Home::new();
    let closed = || std::io::pipe().unwrap().1;
    let relay = Process(home.relayd(LOCAL).stdout(closed()).stderr(closed()).spawn().unwrap());
    eventually(|| home.path(".local/state/relayd/self-signed.pem").exists().then_some(()));
    succeeds(home.relayd("derp-map").stdout(closed()).stderr(closed()));
    relay.signal("TERM");
    assert_eq!(relay.finish().0, Some(0));
}

#[test]
fn a_busy_port_or_a_damaged_key_stops_the_start() {
    let home = Home::new();
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    fails(home.relayd(LOCAL).args(["--admin", &address]), 1, &[&address]);
    home.write("state/derp.key", "privkey:abc");
    fails(home.relayd(LOCAL).args(["--state-dir", "state"]), 1, &["derp.key is damaged", "backup"]);
}

#[test]
fn derp_can_be_off() {
    let (_relay, summary) = start(Home::new().relayd(LOCAL).args(["--listen", "off"]));
    assert_eq!((field(&summary, "DERP"), field(&summary, "stunonly:")), ("off", "true"));
}

#[test]
fn the_token_comes_from_the_strongest_source_and_is_never_shown() {
    let home = Home::new();
    home.write("etc/relayd.toml", "admin-token-file = 'token'");
    home.write("etc/token", "\u{feff}secret-of-config\r\n");
    home.write("token", "secret-of-flag\n");
    for (flags, variable, token) in [
        ("", "", "secret-of-config"),
        ("", "secret-of-variable", "secret-of-variable"),
        ("--admin-token-file token", "secret-of-variable", "secret-of-flag"),
    ] {
        let arguments = format!("{LOCAL} --config etc/relayd.toml --log-level trace {flags}");
        let (relay, summary) = start(home.relayd(&arguments).env("RELAYD_ADMIN_TOKEN", variable));
        let statuses =
            [token, "secret-of-nobody"].map(|token| status_of(field(&summary, "admin"), "/v1/usage", token));
        assert_eq!(statuses, [200, 401]);
        relay.signal("TERM");
        assert!(!(summary + &relay.finish().2).contains("secret-of"));
    }
    assert!(!succeeds(home.relayd("--help").env("RELAYD_ADMIN_TOKEN", "secret-of")).contains("secret-of"));
}

#[test]
fn advertised_addresses_add_up_within_a_source_only() {
    let home = Home::new();
    home.write("relayd.toml", "advertise = ['192.0.2.1:1', '192.0.2.1:2']");
    for (flags, variable, ports) in [
        ("", "", [1, 2]),
        ("", "192.0.2.1:3, 192.0.2.1:4", [3, 4]),
        ("--advertise 192.0.2.1:5 --advertise 192.0.2.1:6", "192.0.2.1:3", [5, 6]),
    ] {
        let arguments = format!("{LOCAL} --config relayd.toml {flags}");
        let (_relay, summary) = start(
            home.relayd(&arguments).env("RELAYD_ADVERTISE", variable).env("RELAYD_ADMIN_TOKEN", "sesame"),
        );
        let body =
            serde_json::json!({ "ClientDisco": (["1", "2"].map(|d| format!("discokey:{}", d.repeat(64)))) })
                .to_string();
        let request = format!(
            "POST /v1/peer-relay/endpoints HTTP/1.0\r\n{SESAME}Content-Length: {}\r\n\r\n{body}",
            body.len()
        );
        let expected = format!(r#""AddrPorts":["192.0.2.1:{}","192.0.2.1:{}"]"#, ports[0], ports[1]);
        let answer = exchange(field(&summary, "admin"), &request);
        assert!(answer.contains(&expected), "{answer}");
    }
}
