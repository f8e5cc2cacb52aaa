use std::io::{BufRead, BufReader};

use relayd_common::limits::operator::LOG_BACKLOG;
use serde_json::{Value, json};

use crate::rig::{Home, LOCAL, SESAME, assert_carried, eventually, exchange, field, metric, pair, start};

#[test]
fn json_lines_say_why_each_client_left() {
    let (relay, summary) = start(Home::new().relayd(LOCAL).args(["--log-format", "json"]));
    assert_carried(pair(&summary));
    eventually(|| (metric(&summary, "relayd_derp_clients") == 0.0).then_some(()));
    let _stays = pair(&summary);
    relay.signal("TERM");
    let lines: Vec<Value> =
        relay.finish().2.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let left = lines.iter().filter(|line| line["message"] == "client left" && line["key"].is_string());
    let reasons: Vec<_> = left.map(|line| line["reason"].clone()).collect();
    assert_eq!(json!(reasons), json!(["client_closed", "client_closed", "shutdown", "shutdown"]));
}

#[test]
fn a_flood_of_one_message_is_cut_short_and_counted() {
    const EVENTS: u64 = 1000;
    let (mut relay, summary) =
        start(Home::new().relayd(LOCAL).args(["--log-format", "json"]).env("RELAYD_ADMIN_TOKEN", "sesame"));
    let log = BufReader::new(relay.0.stderr.take().unwrap());
    let reader = std::thread::spawn(|| {
        log.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap()).collect()
    });
    for number in 0..EVENTS {
        let keys = [format!("discokey:{}", "f".repeat(64)), format!("discokey:{:064x}", number + 1)];
        let body = json!({ "ClientDisco": keys }).to_string();
        let head = format!(
            "POST /v1/peer-relay/endpoints HTTP/1.0\r\n{SESAME}Content-Length: {}\r\n\r\n",
            body.len()
        );
        assert!(exchange(field(&summary, "admin"), &(head + &body)).contains("VNI"));
    }
    relay.signal("TERM");
    let lines: Vec<Value> = reader.join().unwrap();
    let count = |message: &str| lines.iter().filter(|line| line["message"] == message).count() as u64;
    let left_out: u64 = lines.iter().filter_map(|line| line["over_rate"].as_u64()).sum();
    let shown = count("endpoint allocated");
    assert!(shown < EVENTS && shown + left_out >= EVENTS, "{shown} and {left_out}");
    assert_eq!(count("draining on SIGTERM"), 1);
}

#[test]
fn a_log_that_nobody_reads_stops_neither_traffic_nor_the_exit() {
    let (mut relay, summary) = start(Home::new().relayd(LOCAL).args(["--log-level", "debug"]));
    let _unread = relay.0.stderr.take();
    let running = pair(&summary);
    // Each is logged: together they overfill the pipe and the backlog.
    for _ in 0..LOG_BACKLOG + 2000 {
        assert!(exchange(field(&summary, "DERP"), "GET / HTTP/1.0\r\n\r\n").contains("speaks TLS"));
    }
    assert_carried(running);
    assert_carried(pair(&summary));
    relay.signal("TERM");
    assert_eq!(relay.finish().0, Some(0));
}
