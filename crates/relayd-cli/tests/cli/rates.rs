//! Rates and quotas as options, and the quota across a crash.

use crate::rig::{Home, LOCAL, eventually, exchange, fails, field, start, succeeds};

fn metric(summary: &str, name: &str) -> u64 {
    let admin = field(summary, "admin");
    let text = exchange(admin, "GET /metrics HTTP/1.0\r\n\r\n");
    let value = text.lines().find_map(|line| line.strip_prefix(&format!("relayd_{name} ")));
    value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
}

#[test]
fn usage_survives_kill_9() {
    let home = Home::new();
    let run =
        || start(&mut home.relayd(&format!("{LOCAL} --tls off --state-dir state --monthly-quota 1TiB")));
    let (process, summary) = run();
    let derp = field(&summary, "DERP");
    succeeds(&mut home.relayd(&format!("bench http://{derp} --duration 0.2")));
    let sent = metric(&summary, "derp_received_bytes_total");
    eventually(|| (metric(&summary, "derp_clients") == 0).then_some(()));
    let used = metric(&summary, "monthly_usage_bytes");
    // A kick stores all that has changed.
    succeeds(
        &mut home
            .relayd(&format!("kick nobody --for 0 --state-dir state --admin {}", field(&summary, "admin"))),
    );
    process.signal("KILL");
    assert_eq!(process.finish().0, None);

    let (_process, summary) = run();
    assert!(sent > 0 && used > sent);
    assert_eq!(metric(&summary, "monthly_usage_bytes"), used);
    assert_eq!(metric(&summary, "monthly_quota_bytes"), 1 << 40);
}

#[test]
fn a_tenant_table_replaces_or_inherits_the_values_for_all() {
    let home = Home::new();
    let tables =
        "[[tenant]]\nname = 'a\"b'\nmonthly-quota = '2GB'\n[[tenant]]\nname = 'lab'\nrate = '80Mbit'\n";
    home.write("relayd.toml", format!("tenant-monthly-quota = '1GiB'\nconnection-rate = 0.5\n{tables}"));
    let (_process, summary) = start(&mut home.relayd(&format!("{LOCAL} --config relayd.toml")));
    assert_eq!(metric(&summary, r#"tenant_monthly_quota_bytes{tenant="a\"b"}"#), 2_000_000_000);
    assert_eq!(metric(&summary, r#"tenant_monthly_quota_bytes{tenant="lab"}"#), 1 << 30);
}

#[test]
fn doubtful_limits_are_refused_with_the_fix() {
    let home = Home::new();
    home.write("twice.toml", "[[tenant]]\nname = 'a'\n[[tenant]]\nname = 'a'\n");
    for (arguments, phrase) in [
        ("--key-rate 80Mb", "bits or bytes"),
        ("--monthly-quota 0", "off for no limit"),
        ("--key-burst 1MiB", "needs a key-rate"),
        ("--connection-burst 5", "needs a connection-rate"),
        ("--config twice.toml", "merge them"),
    ] {
        fails(&mut home.relayd(&format!("{LOCAL} {arguments}")), 2, &[phrase]);
    }
}
