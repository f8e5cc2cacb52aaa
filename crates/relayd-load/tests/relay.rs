//! The generator's counts, against a relay's own.
#![cfg(test)]

use std::time::Duration;

use relayd::{Builder, Relay, Tls};
use relayd_dial::{Dialer, Trust};
use relayd_load::{Allocation, Datagrams, Error, Load, Pace, Receivers, Report, Storm, Workload};

const WORKLOAD: Workload = Workload {
    pairs: 2,
    size: 1400,
    burst: 4,
    pace: Pace::Window(8),
    duration: Duration::from_millis(500),
    probe: false,
};

fn builder() -> Builder {
    let anywhere = "127.0.0.1:0".parse().unwrap();
    Relay::builder().derp(anywhere).peer_relay(anywhere).shards(2)
}

fn dialer(relay: &Relay) -> Dialer {
    let (scheme, trust) = match relay.derp_map().unwrap().pin() {
        Some(pin) => ("https", Trust::Pin(pin.parse().unwrap())),
        None => ("http", Trust::Roots { ca_file: None }),
    };
    Dialer::new(format!("{scheme}://{}", relay.addresses().derp.unwrap()).parse().unwrap(), &trust).unwrap()
}

#[track_caller]
fn assert_intact(report: &Report, size: usize) {
    assert!(report.packets > 0 && report.delay.is_some(), "{report:?}");
    assert_eq!((report.corrupt, report.reordered, report.bytes), (0, 0, report.packets * size as u64));
}

#[test]
fn derp_packets_of_every_size_arrive_intact() {
    for (tls, size) in [(Tls::SelfSigned, 24), (Tls::SelfSigned, 65_536), (Tls::Off, 1400)] {
        let relay = builder().tls(tls).start().unwrap();
        let report = Load::derp(&dialer(&relay), Workload { size, ..WORKLOAD }).unwrap().run().unwrap();
        assert_intact(&report, size);
        assert!((report.packets..=report.sent).contains(&relay.stats().derp_received.packets), "{report:?}");
    }
}

#[test]
fn a_flood_ends_and_leaves_room_for_the_probe() {
    let relay = builder().start().unwrap();
    let workload = Workload { pace: Pace::Flood, probe: true, ..WORKLOAD };
    let report = Load::derp(&dialer(&relay), workload).unwrap().run().unwrap();
    assert_intact(&report, workload.size);
    assert!(report.probe.is_some());
}

#[test]
fn a_paced_run_offers_no_more_than_its_rate() {
    let relay = builder().start().unwrap();
    let workload = Workload { pace: Pace::Rate(400 * 1400 * 8), ..WORKLOAD };
    let report = Load::derp(&dialer(&relay), workload).unwrap().run().unwrap();
    assert_intact(&report, workload.size);
    assert!(report.sent <= 200, "{report:?}");
}

#[test]
fn datagrams_and_trains_arrive_intact() {
    for datagrams in [Datagrams::Single, Datagrams::Trains] {
        let relay = builder().start().unwrap();
        let allocate = |[a, b]: [_; 2]| {
            let endpoint = relay.allocate(a, b).unwrap();
            Ok(Allocation {
                address: endpoint.addresses[0],
                server_disco: endpoint.server_disco,
                vni: endpoint.vni,
            })
        };
        assert_intact(
            &Load::peer_relay(allocate, datagrams, WORKLOAD).unwrap().run().unwrap(),
            WORKLOAD.size,
        );
    }
}

#[test]
fn the_login_order_decides_whether_pairs_share_a_shard() {
    for order in [Receivers::SameOrder, Receivers::Reversed] {
        let relay = builder().start().unwrap();
        let load = Load::derp_in_order(&dialer(&relay), WORKLOAD, order).unwrap();
        let clients = relay.sessions().clients;
        let shard = |key| clients.iter().find(|client| client.key == key).unwrap().shard;
        let shared: Vec<_> = load.node_keys().into_iter().map(|[a, b]| shard(a) == shard(b)).collect();
        assert_eq!(shared, [order == Receivers::SameOrder; 2]);
    }
}

#[test]
fn flows_run_for_as_long_as_a_storm_beside_them() {
    let relay = builder().start().unwrap();
    let (dialer, duration) = (dialer(&relay), Duration::from_secs(600));
    let load = Load::derp(&dialer, Workload { duration, ..WORKLOAD }).unwrap();
    let (report, storm) = load.run_beside(|| Storm::log_in(&dialer, 20).unwrap()).unwrap();
    assert_eq!((storm.admitted(), storm.failures.len(), report.corrupt), (20, 0, 0));
    assert!(report.elapsed < duration, "{report:?}");
}

#[test]
fn a_relay_that_goes_away_is_an_error() {
    let relay = builder().start().unwrap();
    let load = Load::derp(&dialer(&relay), WORKLOAD).unwrap();
    relay.shutdown();
    assert!(matches!(load.run(), Err(Error::Io(_))));
}

#[test]
fn a_workload_out_of_bounds_is_named() {
    let relay = builder().start().unwrap();
    let error = Load::derp(&dialer(&relay), Workload { size: 23, ..WORKLOAD }).err().unwrap();
    assert_eq!(error.to_string(), "the packet size is 23: choose from 24 to 65536");
}
