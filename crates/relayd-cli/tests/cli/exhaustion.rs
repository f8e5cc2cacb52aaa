//! The relay while the host runs out of something, or kills it.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;

use inotify::{Inotify, WatchMask};

use crate::rig::{Home, LOCAL, Process, assert_carried, eventually, field, metric, pair, start, status_of};

#[test]
fn strangers_that_want_every_descriptor_stop_neither_traffic_nor_the_relays_own_work() {
    let home = Home::new();
    let options = format!("{LOCAL} --state-dir state --monthly-quota 1TB");
    let (relay, summary) = start(&mut home.relayd_after("ulimit -n 96", &options));
    let running = pair(&summary);
    let crowd: Vec<_> = (0..200).map(|_| TcpStream::connect(field(&summary, "DERP")).unwrap()).collect();
    let crowded_out = r#"relayd_derp_closed_connections_total{reason="crowded_out"}"#;
    eventually(|| (metric(&summary, crowded_out) > 0.0).then_some(()));
    assert!(metric(&summary, "relayd_open_files ") < 90.0);
    let stored = || fs::read(home.path("state/ledger.db-wal")).ok();
    let before = stored();
    assert_carried(running);
    eventually(|| (stored() != before).then_some(()));
    assert_eq!(status_of(field(&summary, "admin"), "/healthz", ""), 200);
    drop(crowd);
    eventually(|| (metric(&summary, "relayd_open_files ") < 48.0).then_some(()));
    assert_carried(pair(&summary));
    relay.signal("TERM");
    assert!(relay.finish().2.contains("raise the open-file limit"));
}

#[test]
fn auto_takes_epoll_when_the_rings_do_not_fit_the_limit_on_locked_memory() {
    // Root is exempt from the limit, unless it gives up the capability.
    let limit = r#"ulimit -l 1024; [ "$(id -u)" != 0 ] || exec setpriv --bounding-set -ipc_lock "$0" "$@""#;
    let (home, options) = (Home::new(), format!("{LOCAL} --shards 16"));
    let (relay, summary) = start(&mut home.relayd_after(limit, &options));
    assert_carried(pair(&summary));
    drop(relay);
    assert_eq!(field(&summary, "driver"), "epoll");
    // Some kernels count rings against the cgroup instead, and there it starts.
    let mut insisting = Process(home.relayd_after(limit, &format!("{options} --io uring")).spawn().unwrap());
    let mut printed = BufReader::new(insisting.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    match printed.find(|line| line.starts_with("  driver")) {
        Some(line) => assert_eq!(field(&line, "driver"), "io_uring"),
        None => assert!(matches!(insisting.finish(), (Some(1), _, log) if log.contains("locked memory"))),
    }
}

#[test]
fn a_disk_that_takes_no_byte_stops_no_traffic_and_loses_no_file() {
    let (home, options) = (Home::new(), format!("{LOCAL} --state-dir state --monthly-quota 1TB"));
    let (relay, summary) = start(&mut home.relayd(&options));
    assert_carried(pair(&summary));
    relay.signal("TERM");
    relay.finish();
    let stored = fs::read(home.path("state/ledger.db")).unwrap();

    let (relay, summary) = start(&mut home.relayd_after("trap '' XFSZ; ulimit -f 0", &options));
    assert_carried(pair(&summary));
    eventually(|| (metric(&summary, "relayd_usage_save_failures_total") > 0.0).then_some(()));
    assert_carried(pair(&summary));
    relay.signal("TERM");
    assert_eq!((relay.finish().0, fs::read(home.path("state/ledger.db")).unwrap()), (Some(0), stored));
}

#[test]
fn a_kill_after_any_step_of_writing_leaves_a_state_directory_that_opens() {
    let tailnet =
        if cfg!(feature = "tailnet") { "--control-url http://127.0.0.1:1 --admit-anyone" } else { "" };
    // Each file is made, written, closed and renamed. The last is the ledger.
    let files = if cfg!(feature = "tailnet") { 5 } else { 4 };
    let options = format!("{LOCAL} --state-dir state --monthly-quota 1TB {tailnet}");
    for steps in 1..=4 * files {
        let (home, mut watcher, mut buffer) = (Home::new(), Inotify::init().unwrap(), [0; 4096]);
        fs::create_dir(home.path("state")).unwrap();
        let each_step = WatchMask::CREATE | WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO;
        watcher.watches().add(home.path("state"), each_step).unwrap();
        let (mut victim, mut seen) = (Process(home.relayd(&options).spawn().unwrap()), 0);
        eventually(|| {
            seen +=
                (0..1000).map(|_| watcher.read_events(&mut buffer).map_or(0, Iterator::count)).sum::<usize>();
            (seen >= steps).then(|| victim.0.kill().unwrap())
        });
        victim.finish();

        let kept = |name| fs::read(home.path("state").join(name)).ok();
        let names = ["derp.key", "self-signed.pem", "tailnet.default.keys.json"];
        let before = names.map(kept);
        let _again = start(&mut home.relayd(&options));
        assert!(before.iter().zip(names).all(|(before, name)| before.is_none() || *before == kept(name)));
    }
}
