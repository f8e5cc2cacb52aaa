use crate::rig::{Home, LOCAL, fails, start};

#[test]
fn a_path_after_a_tenant_starts_at_the_config_file() {
    let home = Home::new();
    home.write("etc/keys", format!("nodekey:{}\r\n", "ab".repeat(32)));
    home.write(
        "etc/relayd.toml",
        "allow-keys-file = ['lab=keys']\nrequire-all-checks = true\ntailscaled-socket = 's'",
    );
    let (relay, _) = start(&mut home.relayd(&format!("{LOCAL} --config etc/relayd.toml")));
    relay.signal("TERM");
    let (_, _, log) = relay.finish();
    assert!(log.contains("the file etc/keys (keys: 1) and the tailscaled at etc/s may"), "{log}");
}

#[test]
fn a_wrong_source_stops_the_start_and_shows_no_password() {
    let home = Home::new();
    home.write("keys", "# staff\nsesame\n");
    for (arguments, fix) in [
        ("--allow-keys-file keys", "keys, line 2"),
        ("--allow-keys-file gone", "cannot read gone"),
        ("--verify-url me:sesame@localhost/verify", "https://HOST"),
        ("--verify-url a.b=http://me:sesame@localhost/verify", "https://HOST"),
        ("--verify-url http://me:sesame/1@localhost/verify", "%2F"),
    ] {
        assert!(!fails(&mut home.relayd(&format!("{LOCAL} {arguments}")), 2, &[fix]).contains("sesame"));
    }
}
