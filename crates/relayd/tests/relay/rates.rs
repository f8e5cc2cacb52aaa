//! Rates and quotas over real sockets. How exact the rates are is shown on a virtual clock, in `relayd-sessions`.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use relayd::{Builder, ErrorKind, Io, Limits, TenantLimits, Tls, Verdict};
use relayd_wire::derp::kind;
use relayd_wire::key::SecretKey;

use crate::mesh::{await_route, entry, member};
use crate::support::derp::{Client, builder};
use crate::support::udp::{Peer, wait_until};

fn disco() -> Vec<u8> {
    ["TS💬".as_bytes(), &[7; 100]].concat()
}

fn health(client: &mut Client) -> String {
    let (kind, text) = client.next().unwrap();
    assert_eq!(kind, kind::HEALTH);
    String::from_utf8(text).unwrap()
}

/// Passes 1,000 bytes, and returns what each client is told. The health message can overtake the packet.
fn use_quota_up(from: &mut Client, to: &mut Client) -> [String; 2] {
    from.send(to.key, &[1; 1000]);
    let mut frames = [to.next().unwrap(), to.next().unwrap()];
    frames.sort_by_key(|(kind, _)| *kind == kind::HEALTH);
    let [(first, packet), (second, told)] = frames;
    assert_eq!([first, second], [kind::RECV_PACKET, kind::HEALTH]);
    assert_eq!(packet, [&from.key.as_bytes()[..], &[1; 1000]].concat());
    [health(from), String::from_utf8(told).unwrap()]
}

fn with_quota(state: &Path, bytes: u64) -> Builder {
    builder().state_dir(state).limits(Limits::new().monthly_quota(bytes))
}

fn with_udp(limits: Limits) -> (relayd::Relay, [Peer; 2]) {
    let relay = builder()
        .tls(Tls::Off)
        .hostname("127.0.0.1")
        .peer_relay(([127, 0, 0, 1], 0).into())
        .limits(limits)
        .start()
        .unwrap();
    let peers = Peer::pair(&relay, [relay.addresses().peer_relay.unwrap(); 2]);
    (relay, peers)
}

#[test]
fn a_derp_sender_is_slowed_and_loses_nothing() {
    for io in [Io::Uring, Io::Epoll] {
        let relay = builder().io(io).limits(Limits::new().key_rate(500_000, 20_000)).start().unwrap();
        let (mut a, mut b, started) = (Client::log_in(&relay), Client::log_in(&relay), Instant::now());
        (0..30).for_each(|number| a.pass(&mut b, &[number; 10_000]));
        assert!(started.elapsed() > Duration::from_millis(500));
        assert!(relay.stats().drops.iter().all(|row| row.packets == 0));
        wait_until("the usage", || relay.stats().usage.bytes == 30 * 10_037);
    }
}

#[test]
fn datagrams_over_the_rate_are_dropped_but_disco_passes() {
    let (relay, [a, b]) = with_udp(Limits::new().key_rate(1, 0));
    a.pass(&b, &[1; 20_000]);
    a.socket.send(&a.data_datagram(&[2; 100])).unwrap();
    a.pass(&b, &disco());
    assert_eq!(relay.stats().dropped("peer_relay", "over_rate"), 1);
}

#[test]
fn over_quota_clients_are_told_and_only_disco_over_derp_passes() {
    let (relay, [left, right]) = with_udp(Limits::new().monthly_quota(3000));
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    left.pass(&right, &[1; 2000]);
    let [told_a, told_b] = use_quota_up(&mut a, &mut b);
    for told in [told_a, told_b, health(&mut Client::log_in(&relay))] {
        assert!(told.contains("This relay has used its monthly traffic quota"));
    }
    a.send(b.key, b"data");
    a.pass(&mut b, &disco());
    a.ping();
    left.socket.send(&left.data_datagram(b"data")).unwrap();
    // Its pings must fail too, or the client would stay on a path that carries nothing.
    left.socket.send(&left.data_datagram(&disco())).unwrap();
    wait_until("the drops", || {
        ["derp", "peer_relay"].map(|service| relay.stats().dropped(service, "over_quota")) == [1, 2]
    });

    (0..1000).for_each(|_| a.send(b.key, &disco()));
    a.ping();
    assert!(relay.stats().dropped("derp", "over_quota") > 100);
}

#[test]
fn one_tenants_quota_leaves_the_others_alone() {
    let secret = SecretKey::generate();
    let guest_key = secret.node_key();
    let relay = builder()
        .admission(move |applicant| async move {
            Verdict::admit_as(if applicant.key == guest_key { "guests" } else { "staff" })
        })
        .limits(Limits::new().tenant("guests", TenantLimits::new().monthly_quota(1000)))
        .start()
        .unwrap();
    let (mut guest, mut staff) = (Client::log_in_as(&relay, &secret), Client::log_in(&relay));
    guest.pass(&mut staff, &[1; 1000]);
    assert!(health(&mut guest).contains("Your network"));
    guest.send(staff.key, b"data");
    guest.ping();
    staff.pass(&mut guest, &[2; 5000]);
    staff.ping();
    let guests = &relay.stats().tenant_usage["guests"];
    assert_eq!((guests.bytes, guests.quota), (1037, Some(1000)));
}

#[test]
fn connections_over_the_rate_are_closed_and_counted() {
    let relay = builder().limits(Limits::new().connection_rate(0.0001, 2)).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    let mut third = Client::dial(&relay, a.key);
    third.tls = None;
    third.assert_closed();
    wait_until("the count", || relay.stats().closed("over_connection_rate") == 1);
    a.pass(&mut b, b"still here");
}

#[test]
fn usage_outlasts_a_restart_but_not_the_month() {
    let state = tempfile::tempdir().unwrap();
    let last_month = r#"{"format":1,"year":2024,"month":12,"bytes":999999,"tenants":{"a":5}}"#;
    fs::write(state.path().join("usage.json"), last_month).unwrap();
    let relay = with_quota(state.path(), 1000).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    use_quota_up(&mut a, &mut b);
    drop((a, b, relay));

    let relay = with_quota(state.path(), 1000).start().unwrap();
    assert_eq!((relay.stats().usage.bytes, relay.stats().tenant_usage.len()), (1037, 0));
    assert!(health(&mut Client::log_in(&relay)).contains("quota"));
}

#[test]
fn the_operator_is_warned_at_nine_tenths() {
    let relay = builder().limits(Limits::new().monthly_quota(2200)).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    for problems in [&[][..], &["quota_nearly_used"]] {
        a.pass(&mut b, &[1; 1000]);
        a.ping();
        assert_eq!(Vec::from_iter(relay.problems().iter().map(|problem| problem.kind)), problems);
    }
}

#[test]
fn a_disk_that_takes_no_writes_stops_no_traffic_and_loses_no_count() {
    let state = tempfile::tempdir().unwrap();
    // Unlike a permission, this stops root too.
    let obstacle = state.path().join(".ledger.db.tmp");
    fs::create_dir(&obstacle).unwrap();
    let relay = with_quota(state.path(), 1 << 30).admin(([127, 0, 0, 1], 0).into()).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    a.pass(&mut b, &[1; 1000]);
    wait_until("a failed save", || {
        !crate::admin::metrics(&relay).contains("relayd_usage_save_failures_total 0")
    });
    a.pass(&mut b, &[1; 1000]);
    assert_eq!(relay.problems()[0].kind, "ledger_not_stored");
    fs::remove_dir(obstacle).unwrap();
    drop((a, b, relay));
    assert_eq!(with_quota(state.path(), 1 << 30).start().unwrap().stats().usage.bytes, 2 * 1037);
}

#[test]
fn a_mesh_peers_traffic_counts_for_the_quota_but_for_no_key() {
    let limits = Limits::new().key_rate(1, 0).monthly_quota(1 << 30);
    let limited = member("a").limits(limits).start().unwrap();
    let free = member("a").mesh_with(entry(&limited)).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&free), Client::log_in(&limited));
    await_route(&free, &mut a, &mut b);
    (0..10).for_each(|_| a.pass(&mut b, &[1; 10_000]));
    wait_until("the usage", || limited.stats().usage.bytes > 100_000);
}

#[test]
fn a_reload_that_raises_or_lifts_the_quota_clears_the_notice_and_keeps_the_count() {
    let state = tempfile::tempdir().unwrap();
    let relay = with_quota(state.path(), 1000).start().unwrap();
    let (mut a, mut b) = (Client::log_in(&relay), Client::log_in(&relay));
    for quota in [2000, u64::MAX] {
        assert!(use_quota_up(&mut a, &mut b).iter().all(|told| !told.is_empty()));
        assert_eq!(relay.reconfigure(with_quota(state.path(), 0)).unwrap_err().kind(), ErrorKind::Invalid);
        assert!(relay.reconfigure(with_quota(state.path(), quota)).unwrap().needs_restart.is_empty());
        assert_eq!([health(&mut a), health(&mut b)], ["", ""]);
    }
    a.pass(&mut b, &[1; 1000]);
    wait_until("the usage", || relay.usage(None).is_ok() && relay.stats().usage.bytes == 3 * 1037);
}
