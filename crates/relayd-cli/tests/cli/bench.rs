use relayd::{Builder, Relay, Tls, Verdict};

use crate::rig::{Home, fails, succeeds};

fn builder() -> Builder {
    Relay::builder().derp("127.0.0.1:0".parse().unwrap()).shards(1)
}

fn bench(relay: &Relay, scheme: &str) -> String {
    format!("bench {scheme}://{} --duration 0.5", relay.addresses().derp.unwrap())
}

#[test]
fn measures_a_pinned_relay_at_a_gentle_rate() {
    let (home, relay) = (Home::new(), builder().start().unwrap());
    let (command, map) = (bench(&relay, "https"), relay.derp_map().unwrap());
    let output = succeeds(&mut home.relayd(&format!("{command} --json --pin {}", map.pin().unwrap())));
    let result: serde_json::Value = serde_json::from_str(&output).unwrap();
    let bytes = result["delivered_bytes"].as_u64().unwrap();
    assert!((1..=625_000 + 1400).contains(&bytes) && result["corrupt_packets"] == 0, "{output}");
    assert!(relay.stats().derp_received.packets >= bytes / 1400);
    fails(&mut home.relayd(&format!("{command} --pin sha256-raw:{}", "0".repeat(64))), 1, &["TLS handshake"]);
}

#[test]
fn runs_flat_out_and_names_bad_options() {
    let (home, relay) = (Home::new(), builder().tls(Tls::Off).start().unwrap());
    let command = bench(&relay, "http");
    assert!(succeeds(&mut home.relayd(&format!("{command} --rate max --pairs 2"))).contains("0 corrupt"));
    for (option, phrase) in [
        ("--size 0", "packet size is 0"),
        ("--pairs 0", "pairs is 0"),
        ("--duration 601", "to 600000"),
        ("--duration nan", "expected seconds"),
        ("--rate 0", "above zero"),
        ("--pin abc", "sha256-raw:"),
    ] {
        fails(&mut home.relayd(&format!("{command} {option}")), 2, &[phrase]);
    }
}

#[test]
fn a_private_relay_is_explained() {
    let relay = builder().tls(Tls::Off).admission(|_| async { Verdict::refuse("members only") });
    let relay = relay.start().unwrap();
    fails(&mut Home::new().relayd(&bench(&relay, "http")), 1, &["refused the login", "private relay"]);
}
