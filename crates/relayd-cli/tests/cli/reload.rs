use crate::rig::{Home, fails, start, succeeds};

#[test]
fn reload_prints_the_outcome_and_fails_if_it_was_refused() {
    let home = Home::new();
    let base = "listen = '127.0.0.1:0'\nstun = 'off'\npeer-relay = 'off'\nadmin = 'off'\n";
    home.write("relayd.toml", base);
    let (relay, _) = start(&mut home.relayd("--config relayd.toml"));
    let reload = || home.relayd(&format!("reload --pid {}", relay.0.id()));

    home.write("relayd.toml", format!("{base}key-rate = '1MB'\ntcp-congestion = 'reno'\n"));
    assert_eq!(
        succeeds(&mut reload()),
        "reloaded, and read the files again\nchanged: limits\nneeds a restart: tcp-congestion\n"
    );
    home.write("relayd.toml", format!("{base}allow-keys-file = 'absent'\n"));
    fails(&mut reload(), 1, &["refused, and nothing changed", "absent"]);
    fails(&mut home.relayd(&format!("reload --pid {}", std::process::id())), 1, &["does not answer"]);
}
