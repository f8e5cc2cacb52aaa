use std::net::TcpListener;
use std::process::Command;

use serde_json::Value;

use crate::rig::{Home, LOCAL, Process, eventually, field, start, succeeds};

struct Findings(Vec<Value>);

impl Findings {
    fn of(command: &mut Command) -> Self {
        let (code, stdout, stderr) = Process(command.arg("--json").spawn().unwrap()).finish();
        let report: Value = serde_json::from_str(&stdout).unwrap_or_else(|_| panic!("{stdout}{stderr}"));
        let findings = Self(report["checks"].as_array().unwrap().clone());
        let is_sound = findings.with("fail").is_empty();
        assert_eq!((code, &report["ok"]), (Some((!is_sound).into()), &is_sound.into()));
        findings
    }

    fn local(home: &Home, summary: &str) -> Self {
        Self::of(home.relayd("doctor --admin").arg(field(summary, "admin")))
    }

    fn remote(home: &Home, summary: &str, options: &str) -> Self {
        let derp = field(summary, "DERP");
        let [stun, udp] = ["STUN", "peer relay"].map(|name| field(summary, name).rsplit(':').next().unwrap());
        let ports = format!("--stun-port {stun} --peer-relay-port {udp}");
        Self::of(&mut home.relayd(&format!("doctor https://{derp} {ports} {options}")))
    }

    fn with(&self, outcome: &str) -> Vec<&str> {
        let matching = self.0.iter().filter(|finding| finding["outcome"] == outcome);
        matching.map(|finding| finding["check"].as_str().unwrap()).collect()
    }

    #[track_caller]
    fn assert(&self, check: &str, outcome: &str, phrase: &str) {
        let matches = |finding: &Value| {
            finding["check"] == check
                && finding["outcome"] == outcome
                && finding["detail"].as_str().unwrap().contains(phrase)
        };
        assert!(self.0.iter().any(matches), "{:#?}", self.0);
    }
}

const STEPS: [&str; 8] =
    ["admin", "TCP", "certificate", "upgrade", "admission", "packet", "STUN", "peer relay"];

#[test]
fn a_sound_relay_passes_every_step_in_order_even_if_it_is_private() {
    let home = Home::new();
    home.write("keys", "");
    for (options, admission) in [("", "a new key is admitted"), ("--allow-keys-file keys", "private")] {
        let (_relay, summary) = start(&mut home.relayd(&format!("{LOCAL} {options}")));
        let findings = Findings::local(&home, &summary);
        assert!(
            findings.with("ok").starts_with(&STEPS) && findings.with("fail").is_empty(),
            "{:#?}",
            findings.0
        );
        findings.assert("admission", "ok", admission);
        findings.assert("peer relay", "ok", "did not cross the firewall");
        let checked = [findings.with("ok"), findings.with("warn")].concat();
        let host = ["UDP buffers", "UDP drops", "congestion", "io_uring", "kTLS", "open files"];
        findings.assert("client addresses", "skip", "no client of another host");
        assert!(host.iter().all(|check| checked.contains(check)), "{checked:?}");
    }
}

#[test]
fn from_outside_it_checks_the_pin_and_uses_a_key_that_is_admitted() {
    let home = Home::new();
    home.write("keys", succeeds(&mut home.relayd("keygen a")) + &succeeds(&mut home.relayd("keygen b")));
    let (_relay, summary) = start(home.relayd(LOCAL).args(["--allow-keys-file", "keys"]));
    let pin = field(&summary, "certname:").trim_matches('"');

    let stranger = Findings::remote(&home, &summary, "");
    stranger.assert("certificate", "warn", pin);
    stranger.assert("packet", "skip", "--client-key");
    assert!(stranger.with("fail").is_empty());

    let members = Findings::remote(&home, &summary, &format!("--pin {pin} --client-key a --client-key b"));
    assert_eq!(members.with("ok"), [&STEPS[1..], &["peer relay port", "NAT", "path"]].concat());
    stranger.assert("peer relay port", "ok", "answers from here");
    stranger.assert("NAT", "ok", "there is no NAT");
    let measured = Findings::remote(&home, &summary, "--client-key a --speed");
    ["DERP speed", "UDP speed"].into_iter().for_each(|check| measured.assert(check, "ok", "% lost"));
    Findings::remote(&home, &summary, "--client-key a").assert("packet", "ok", "to itself");

    let wrong = Findings::remote(&home, &summary, &format!("--pin sha256-raw:{}", "0".repeat(64)));
    wrong.assert("certificate", "fail", pin);
}

#[test]
fn a_missing_relay_and_one_that_speaks_no_tls_are_explained() {
    let home = Home::new();
    // No other test uses this address, so the port stays closed.
    let closed = TcpListener::bind("127.0.0.78:0").unwrap().local_addr().unwrap();
    Findings::of(&mut home.relayd(&format!("doctor --admin {closed}"))).assert(
        "admin",
        "fail",
        "Start relayd",
    );
    Findings::of(&mut home.relayd(&format!("doctor http://{closed}"))).assert("TCP", "fail", "firewall");

    let (_relay, summary) =
        start(home.relayd(LOCAL).args(["--tls", "off"]).env("RELAYD_ADMIN_TOKEN", "sesame"));
    Findings::remote(&home, &summary, "").assert("certificate", "fail", "use http://");
    // The relay gives its token to its own user.
    Findings::local(&home, &summary).assert("admin", "ok", "relayd");
    let mut with_token = home.relayd(&format!("doctor --admin {}", field(&summary, "admin")));
    Findings::of(with_token.env("RELAYD_ADMIN_TOKEN", "guess")).assert("admin", "fail", "--admin-token-file");
    Findings::of(with_token.env("RELAYD_ADMIN_TOKEN", "sesame")).assert(
        "packet",
        "ok",
        "between two clients",
    );
}

#[test]
fn what_is_broken_inside_the_relay_fails_with_its_fix() {
    let home = Home::new();
    home.write("mesh.key", "ab".repeat(32));
    let closed = TcpListener::bind("127.0.0.79:0").unwrap().local_addr().unwrap();
    let options =
        format!("--verify-url http://{closed}/verify --mesh-key-file mesh.key --mesh-with http://{closed}");
    let (_relay, summary) = start(&mut home.relayd(&format!("{LOCAL} {options} --advertise {closed}")));
    let findings = Findings::local(&home, &summary);
    findings.assert("admission", "fail", "verifier is down");
    findings.assert("verifier", "fail", "127.0.0.79");
    findings.assert("mesh", "fail", "Check that the server runs");
    findings.assert("peer relay", "warn", "test from another");

    drop(_relay);
    let (_relay, summary) = start(home.relayd(LOCAL).args(["--monthly-quota", "1kB"]));
    let over_quota = || {
        Some(Findings::local(&home, &summary)).filter(|findings| findings.with("fail").contains(&"packet"))
    };
    let findings = eventually(over_quota);
    findings.assert("packet", "fail", "monthly traffic quota");
    findings.assert("quota", "fail", "Raise it");
}

#[test]
fn a_name_that_leads_to_a_dead_proxy_or_another_server_fails() {
    let home = Home::new();
    let (_relay, summary) = start(home.relayd(LOCAL).args(["--hostname", "127.0.0.80"]));
    Findings::local(&home, &summary).assert("TCP", "fail", "its proxy");

    home.write(
        "other/self-signed.pem",
        std::fs::read(home.path(".local/state/relayd/self-signed.pem")).unwrap(),
    );
    let (_other, other) =
        start(&mut home.relayd(&format!("{LOCAL} --listen 127.0.0.81:0 --state-dir other")));
    let same_port = field(&other, "DERP").replace(".81:", ".82:");
    let options = format!("{LOCAL} --hostname 127.0.0.81 --listen {same_port} --derper-key-file own.key");
    drop(_relay);
    let (_relay, summary) = start(&mut home.relayd(&options));
    let findings = Findings::local(&home, &summary);
    findings.assert("server key", "fail", "another DERP server");
    findings.assert("packet", "ok", "between two clients");
}
