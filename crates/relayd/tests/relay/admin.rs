//! The admin listener, over a real socket.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use relayd::{Builder, DiscoKey, ErrorKind, Relay};
use relayd_common::limits::admin::{BODY_BYTES, CONNECTIONS};
use serde_json::{Value, json};

const ALLOCATE: &str = "POST /v1/peer-relay/endpoints";
const LOCAL: &str = "Host: localhost\r\nAuthorization: Bearer sesame";

fn builder() -> Builder {
    let any_port = "127.0.0.1:0".parse().unwrap();
    Relay::builder().shards(1).admin(any_port).admin_token("sesame").peer_relay(any_port)
}

fn connect(relay: &Relay) -> TcpStream {
    let stream = TcpStream::connect(relay.addresses().admin.unwrap()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
    stream
}

fn ask(relay: &Relay, line: &str, headers: &str, body: &str) -> (u16, String) {
    let mut stream = connect(relay);
    let length = body.len();
    let request = format!(
        "{line} HTTP/1.1\r\n{headers}\r\nConnection: close\r\nContent-Length: {length}\r\n\r\n{body}"
    );
    stream.write_all(request.as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    (answer[9..12].parse().unwrap(), answer.split_once("\r\n\r\n").unwrap().1.to_owned())
}

fn keys() -> [DiscoKey; 2] {
    [1, 2].map(|byte| DiscoKey::from_bytes([byte; 32]))
}

fn pair() -> String {
    json!({ "ClientDisco": keys() }).to_string()
}

pub fn metrics(relay: &Relay) -> String {
    ask(relay, "GET /metrics", LOCAL, "").1
}

#[test]
fn an_allocation_is_gos_server_endpoint_and_shows_everywhere() {
    let relay = builder().start().unwrap();
    // The type that `curl -d` gives its body.
    let headers = &format!("{LOCAL}\r\nContent-Type: application/x-www-form-urlencoded");
    let (status, body) = ask(&relay, ALLOCATE, headers, &pair());
    let same = relay.allocate(keys()[0], keys()[1]).unwrap();
    let expected = json!({
        "ServerDisco": same.server_disco, "ClientDisco": keys(), "LamportID": same.lamport_id, "VNI": same.vni,
        "AddrPorts": [relay.addresses().peer_relay], "BindLifetime": "30s", "SteadyStateLifetime": "5m0s",
    });
    assert_eq!((status, serde_json::from_str::<Value>(&body).unwrap()), (200, expected));

    let sessions: Value = serde_json::from_str(&ask(&relay, "GET /v1/sessions", LOCAL, "").1).unwrap();
    assert_eq!((&sessions["clients"], &sessions["endpoints"][0]["vni"]), (&json!([]), &json!(same.vni)));
    assert!(metrics(&relay).contains("\nrelayd_peer_relay_endpoints 1\n"));
}

#[test]
fn a_wrong_request_is_told_why() {
    let relay = builder().start().unwrap();
    let [a, b] = keys();
    let bodies = [json!([a]), json!([a, a]), json!([a, b, b]), json!([a, "nodekey:00"]), json!(null)];
    for body in bodies.map(|keys| json!({ "ClientDisco": keys }).to_string()).into_iter().chain(["{".into()])
    {
        let (status, answer) = ask(&relay, ALLOCATE, LOCAL, &body);
        assert_eq!(status, 400, "{body}");
        assert!(serde_json::from_str::<Value>(&answer).unwrap()["error"].is_string());
    }
    assert_eq!(ask(&relay, ALLOCATE, LOCAL, &" ".repeat(BODY_BYTES + 1)).0, 413);
    assert_eq!(ask(&relay, "GET /v1/peer-relay/endpoints", LOCAL, "").0, 405);
    assert_eq!(ask(&relay, "GET /v2", LOCAL, "").0, 404);
    assert_eq!(relay.stats().peer_relay_endpoints, 0);

    let any_port = "127.0.0.1:0".parse().unwrap();
    let without_peer_relay =
        Relay::builder().shards(1).admin(any_port).admin_token("sesame").stun(any_port).start().unwrap();
    assert_eq!(ask(&without_peer_relay, ALLOCATE, LOCAL, &pair()).0, 503);
}

#[test]
fn a_web_page_cannot_drive_it() {
    let relay = builder().start().unwrap();
    for headers in [
        "Host: rebound.test:9340\r\nOrigin: http://rebound.test:9340\r\nSec-Fetch-Site: same-origin",
        "Host: 127.0.0.1.rebound.test",
        "Host: 0.0.0.0:9340",
        "Host: localhost:9340\r\nOrigin: https://other.test",
        "Host: localhost:9340\r\nOrigin: http://localhost:8080",
        "Host: localhost:9340\r\nOrigin: null",
        "Host: localhost:9340\r\nSec-Fetch-Site: cross-site",
        "Host: localhost:9340\r\nSec-Fetch-Site: same-site",
    ] {
        assert_eq!(ask(&relay, ALLOCATE, headers, &pair()).0, 401, "{headers}");
        assert_eq!(ask(&relay, "GET /metrics", headers, "").0, 403, "{headers}");
    }
    assert_eq!(relay.stats().peer_relay_endpoints, 0);
    assert!(metrics(&relay).contains("relayd_admin_refusals_total{reason=\"browser\"} 8\n"));
    for headers in ["Host: [::1]:1\r\nOrigin: http://[::1]:1", "Host: LOCALHOST\r\nSec-Fetch-Site: none"] {
        assert_eq!(ask(&relay, "GET /metrics", headers, "").0, 200, "{headers}");
    }
}

#[test]
fn a_token_guards_all_but_health_and_metrics_also_when_none_is_set() {
    let state = tempfile::tempdir().unwrap();
    let unset = Relay::builder().shards(1).admin(([127, 0, 0, 1], 0).into()).stun(([127, 0, 0, 1], 0).into());
    let mut tokens = Vec::new();
    for builder in
        [builder(), unset.clone(), unset.clone().state_dir(state.path()), unset.state_dir(state.path())]
    {
        let relay = builder.start().unwrap();
        let status = |line, credentials: &str| {
            ask(&relay, line, &format!("Host: localhost\r\nAuthorization: {credentials}"), "").0
        };
        for wrong in ["", "Bearer", "Bearer sesam", "Bearer sesame2", "Basic sesame", "sesame"] {
            let guarded = [
                "GET /v1/sessions",
                "GET /v1/status",
                "GET /v1/usage",
                "POST /v1/kick",
                "POST /v1/guests",
                ALLOCATE,
            ];
            assert_eq!(guarded.map(|line| status(line, wrong)), [401; 6], "{wrong}");
            assert_eq!(["GET /metrics", "GET /healthz"].map(|line| status(line, wrong)), [200; 2]);
        }
        tokens.extend(relay.admin_token());
        assert_eq!(status("GET /v1/sessions", &format!("bearer {}", tokens.last().unwrap())), 200);
    }
    let stored = std::fs::read_to_string(state.path().join("admin.token")).unwrap();
    assert!(tokens[0] == "sesame" && tokens[1] != stored.trim() && tokens[2..] == [stored.trim(); 2]);
}

#[test]
fn it_does_not_start_with_an_unusable_token() {
    for builder in [builder().admin_token(""), builder().admin_token("open\nsesame")] {
        let error = builder.start().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Invalid);
        assert!(error.to_string().contains("token") && !error.to_string().contains("sesame"), "{error}");
    }
}

#[test]
fn idle_connections_do_not_lock_a_probe_out() {
    let relay = builder().start().unwrap();
    let mut idle: Vec<_> = (0..CONNECTIONS).map(|_| connect(&relay)).collect();
    assert_eq!(ask(&relay, "GET /healthz", LOCAL, ""), (200, "ok\n".to_owned()));
    assert_eq!(idle[0].read(&mut [0]).unwrap(), 0);
    assert!(!metrics(&relay).contains("{reason=\"crowded\"} 0\n"));
}

#[test]
fn the_manual_lists_every_metric_and_reason() {
    let any_port = "127.0.0.1:0".parse().unwrap();
    let text = metrics(&builder().derp(any_port).stun(any_port).start().unwrap());
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/admin.md")).unwrap();
    let samples = || text.lines().filter(|line| !line.starts_with('#'));
    let names = samples().filter_map(|line| line.split(['{', ' ']).next());
    let reasons = samples().filter_map(|line| line.split_once("reason=\"")?.1.split('"').next());
    let missing: Vec<_> =
        names.chain(reasons).filter(|word| !manual.contains(&format!("`{word}`"))).collect();
    assert!(samples().count() > 100 && missing.is_empty(), "docs/admin.md lacks {missing:?}");
}

#[test]
fn the_alerts_and_the_dashboard_use_only_metrics_that_exist() {
    let limits =
        relayd::Limits::new().monthly_quota(1).tenant("a", relayd::TenantLimits::new().monthly_quota(1));
    let limits = limits.machines("user:ann", relayd::TenantLimits::new().monthly_quota(1));
    let text = metrics(&builder().derp("127.0.0.1:0".parse().unwrap()).limits(limits).start().unwrap());
    let known: Vec<_> = text.lines().filter_map(|line| line.split(['{', ' ']).next()).collect();
    let read = |name| {
        std::fs::read_to_string(format!("{}/../../config/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let used =
        serde_json::from_str::<Value>(&read("grafana.json")).unwrap().to_string() + &read("alerts.yml");
    let names: Vec<_> = used
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .filter(|word| word.starts_with("relayd_"))
        .collect();
    let unknown: Vec<_> = names.iter().filter(|name| !known.contains(name)).collect();
    assert!(!names.is_empty() && unknown.is_empty(), "{unknown:?}");
}
