//! Each machine's link in words: its round trip, its loss, the way that its traffic takes, and why.

use std::collections::BTreeMap;
use std::time::Duration;

use relayd_common::Moment;
use relayd_sessions::{Account, Endpoint, Table, Way};
use relayd_steering::Why;

use crate::dataplane::peer_relay::PeerRelay;
use crate::{Link, NodeKey};

/// How long a side may be silent and still count as sending.
const IN_USE: Duration = Duration::from_secs(10);
/// Fewer packets than this say nothing of loss.
const LOSS_SAMPLE: u64 = 200;
/// A machine with several peers shows the last of these that any of them takes.
const WAYS: [&str; 4] = ["derp", "udp", "half_bridged", "bridged"];

const USE_BBR: &str = "Use BBR on this machine (net.ipv4.tcp_congestion_control=bbr): the relay cannot repair what is lost before it.";
const MOVE_HOME: &str = "Make this relay its home region: the bridge needs its DERP connection.";

pub(super) fn describe(table: &Table, peer_relay: &PeerRelay, now: Moment) -> Vec<Link> {
    let mut links = BTreeMap::new();
    for (connection, is_active) in table.connections() {
        if is_active && !connection.is_mesh() && !connection.flags.own {
            let (tcp, link) = (connection.tcp.load(), link_of(&mut links, &connection.account));
            link.round_trip_ms = tcp.round_trip().map(milliseconds);
            link.loss_percent = (u64::from(tcp.segments) >= LOSS_SAMPLE).then(|| percent(tcp.loss.into()));
        }
    }
    for endpoint in table.endpoints.all() {
        let is_sending = |&side: &usize| {
            endpoint.received(side).packets.get() > 0 && now.since(endpoint.last_seen(side)) < IN_USE
        };
        for side in (0..2).filter(is_sending) {
            add_direction(&mut links, &endpoint, side, peer_relay.bridge.whys(endpoint.vni)[side]);
        }
    }
    let mut links = Vec::from_iter(links.into_values());
    let concern = |link: &Link| (link.advice.is_some(), link.loss_percent.map(f64::to_bits));
    links.sort_by_key(|link| std::cmp::Reverse(concern(link)));
    links
}

fn link_of<'a>(links: &'a mut BTreeMap<NodeKey, Link>, account: &Account) -> &'a mut Link {
    links.entry(account.key).or_insert_with(|| Link {
        key: account.key,
        machine: account.machine(),
        round_trip_ms: None,
        loss_percent: None,
        way: WAYS[0].into(),
        why: "nothing comes for it by the peer relay".into(),
        advice: None,
    })
}

fn add_direction(links: &mut BTreeMap<NodeKey, Link>, endpoint: &Endpoint, from: usize, why: Why) {
    if let (Why::UploadLoses(loss), Some(sender)) = (why, endpoint.account(from)) {
        link_of(links, sender).advice = Some(format!("Its upload loses {}%. {USE_BBR}", percent(loss)));
    }
    let Some(receiver) = endpoint.account(1 - from) else { return };
    let (link, bindings) = (link_of(links, receiver), endpoint.snapshot());
    link.round_trip_ms = endpoint.round_trip(1 - from).map(milliseconds).or(link.round_trip_ms);
    if let Why::Lossy { loss, .. } | Why::NotConnected(loss) = why {
        link.loss_percent = Some(percent(loss));
    }
    if let Why::NotConnected(_) = why {
        link.advice = Some(MOVE_HOME.into());
    }
    let (way, words) = match (bindings.paths[1 - from], bindings.ways[from]) {
        (None, _) => ("half_bridged", "it has no UDP, and its peer sends by UDP".into()),
        (_, Way::Bridged) if receiver.route().is_some() => ("bridged", words(why)),
        _ => ("udp", words(why)),
    };
    let rank = |way: &str| WAYS.iter().position(|it| *it == way);
    if rank(way) > rank(&link.way) || (way == link.way && why != Why::NotHeldBack) {
        (link.way, link.why) = (way.into(), words);
    }
}

fn words(why: Why) -> String {
    let gain = |before: f64, now: f64| format!("{:.1} → {:.1} Mbit/s", before * 8e-6, now * 8e-6);
    match why {
        Why::NotHeldBack => "no loss holds a transfer back".into(),
        Why::Trying => "a transfer has slowed, so the bridge is being tried".into(),
        Why::Lossy { loss, before, now } => format!("UDP loses {}%; {}", percent(loss), gain(before, now)),
        Why::Throttled { before, now } => format!("UDP is slower than TCP; {}", gain(before, now)),
        Why::NoGain => "the bridge was tried, and was no faster".into(),
        Why::UploadLoses(loss) => format!("its peer's own link loses {}%", percent(loss)),
        Why::NotConnected(loss) => {
            format!("UDP loses {}%, but it has no DERP connection here", percent(loss))
        }
        Why::Always => "bridge is set to always".into(),
    }
}

fn milliseconds(time: Duration) -> f64 {
    (time.as_secs_f64() * 1e4).round() / 10.0
}

fn percent(part: f64) -> f64 {
    (part * 1e4).round() / 100.0
}
