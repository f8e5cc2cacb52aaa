//! Compares the DERP map that a control server publishes with this relay's own entry.

use std::fmt::Display;

use super::finding::{Kind, list};
use crate::DerpMap;
use crate::api::{Host, Pinned};
use crate::control::directory::{MapServer, TailnetView};
use relayd_wire::finding::Finding;

const PIN_PREFIX: &str = "sha256-raw:";
const PUBLISH: &str = "Give the control server what `relayd derp-map` prints.";

/// What would show that a difference is harmless, as when a proxy or a port forward explains it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Excuse {
    None,
    TcpArrival,
    StunRequest,
}

pub(super) struct Comparison<'a> {
    /// The map's entry for this relay.
    pub listed: Option<&'a MapServer>,
    pub differences: Vec<(Finding, Excuse)>,
}

/// `pins` are the certificates that the relay serves now, the default first.
pub(super) fn compare<'a>(own: &DerpMap, pins: &[Pinned], view: &'a TailnetView) -> Comparison<'a> {
    let tailnet = &view.name;
    let has_own_pin =
        |server: &MapServer| pin_of(server).is_some_and(|pin| pins.iter().any(|served| served.pin == pin));
    let is_at_host = |server: &MapServer| {
        let is_own_name = pins.iter().any(|served| served.server_name.as_ref() == Some(&server.host));
        leads_to(server, &own.host, is_own_name)
    };
    let likeness = |server: &&MapServer| {
        let at_port = is_at_host(server) && server.derp_port == own.derp_port;
        // On the same host, another pin and another port is another server.
        let at_host = is_at_host(server) && (pin_of(server).is_none() || server.region == own.region);
        (
            has_own_pin(server) && at_port,
            has_own_pin(server),
            at_port,
            at_host,
            view.own_region == Some(server.region),
        )
    };
    let Some(listed) =
        view.servers.iter().max_by_key(likeness).filter(|best| likeness(best) != Default::default())
    else {
        let rivals: Vec<_> = view.servers.iter().filter(|server| server.region == own.region).collect();
        let finding = match rivals.is_empty() {
            true => Kind::NotInMap.failure(
                tailnet,
                format!("the DERP map of {tailnet} has no entry for {}", own.host),
                "The entry was never published, so no node uses this relay's DERP or STUN.",
                &format!("{PUBLISH} To be a peer relay alone, set listen and stun to off."),
            ),
            false => Kind::RegionTaken.failure(
                tailnet,
                format!(
                    "in the DERP map of {tailnet}, region {} is {} and not {}",
                    own.region,
                    list(rivals.iter().map(|server| &server.host)),
                    own.host
                ),
                "Another server has the same region ID, or this relay's address has changed.",
                &format!("Give each relay its own region-id. {PUBLISH}"),
            ),
        };
        return Comparison { listed: None, differences: vec![(finding, Excuse::TcpArrival)] };
    };

    let mut differences = Vec::new();
    let mut differ = |what: &str, theirs: &dyn Display, ours: &dyn Display, excuse| {
        let seen = format!("the DERP map of {tailnet} gives the {what} {theirs}, and this relay has {ours}");
        let cause = "The published entry is mistyped or out of date, so nodes cannot use it.";
        differences
            .push((Kind::MapDisagrees.failure(format!("{tailnet} {what}"), seen, cause, PUBLISH), excuse));
    };
    let or_none = |value: Option<String>| value.unwrap_or_else(|| "none".into());
    let served =
        pins.iter().rfind(|served| served.server_name.as_ref() == Some(&listed.host)).or(pins.first());
    if own.derp_port.is_some() && !listed.is_unchecked {
        match (pin_of(listed), served.map(|served| &served.pin)) {
            (theirs, ours) if theirs.as_ref() == ours => {}
            (Some(theirs), Some(ours)) => differ("pin", &theirs, ours, Excuse::None),
            (theirs, ours) => differ("pin", &or_none(theirs), &or_none(ours.cloned()), Excuse::TcpArrival),
        }
    }
    if !is_at_host(listed) {
        let theirs = if listed.ips.is_empty() { listed.host.clone() } else { list(&listed.ips) };
        differ("address", &theirs, &own.host, Excuse::TcpArrival);
    }
    for (what, theirs, ours, excuse) in [
        ("DERP port", listed.derp_port, own.derp_port, Excuse::TcpArrival),
        ("STUN port", listed.stun_port, own.stun_port, Excuse::StunRequest),
    ] {
        // Leaving STUN out of the map is a choice.
        if theirs != ours && (theirs.is_some() || excuse == Excuse::TcpArrival) {
            let [theirs, ours] = [theirs, ours].map(|port| or_none(port.map(|port| port.to_string())));
            differ(what, &theirs, &ours, excuse);
        }
    }
    Comparison { listed: Some(listed), differences }
}

fn pin_of(server: &MapServer) -> Option<String> {
    server.cert_name.clone().filter(|name| name.starts_with(PIN_PREFIX))
}

/// An entry's addresses replace DNS. Beside a name they cannot be judged from here.
fn leads_to(server: &MapServer, host: &Host, is_own_name: bool) -> bool {
    let is_named = Host::parse(server.host.trim_matches(['[', ']'])).is_ok_and(|named| named == *host);
    match host {
        Host::Ip(ip) if server.ips.iter().any(|other| other.is_ipv4() == ip.is_ipv4()) => {
            server.ips.contains(ip)
        }
        _ => is_named || is_own_name,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kind and the subject of each difference, once `edit` has changed a map that is right.
    fn found(edit: fn(&mut MapServer)) -> Vec<(Kind, String)> {
        let address = |port| Some(([0, 0, 0, 0], port).into());
        let own = DerpMap::new(
            Host::parse("192.0.2.1").ok(),
            false,
            address(443),
            address(3478),
            &Default::default(),
        )
        .unwrap();
        let mut server = MapServer {
            region: 900,
            host: "192.0.2.1".into(),
            ips: vec![[192, 0, 2, 1].into()],
            cert_name: Some("sha256-raw:aa".into()),
            derp_port: Some(443),
            stun_port: Some(3478),
            ..MapServer::default()
        };
        edit(&mut server);
        let view = TailnetView { name: "t".into(), servers: vec![server], ..TailnetView::default() };
        let pins = [("aa", None), ("cc", Some("next.invalid".into()))]
            .map(|(pin, server_name)| Pinned { pin: format!("sha256-raw:{pin}"), server_name });
        let differences = compare(&own, &pins, &view).differences;
        differences.into_iter().map(|(finding, _)| (Kind::of(&finding).unwrap(), finding.subject)).collect()
    }

    #[test]
    fn each_difference_is_named_and_a_choice_is_not() {
        let disagrees = |what: &str| [(Kind::MapDisagrees, format!("t {what}"))];
        assert_eq!(found(|_| {}), []);
        assert_eq!(found(|it| (it.region, it.stun_port) = (901, None)), []);
        assert_eq!(found(|it| it.cert_name = Some("sha256-raw:bb".into())), disagrees("pin"));
        assert_eq!(
            found(|it| (it.host, it.cert_name) = ("next.invalid".into(), Some("sha256-raw:cc".into()))),
            []
        );
        assert_eq!(found(|it| it.cert_name = Some("sha256-raw:cc".into())), disagrees("pin"));
        assert_eq!(found(|it| it.cert_name = None), disagrees("pin"));
        assert_eq!(found(|it| it.ips = vec![[192, 0, 2, 9].into()]), disagrees("address"));
        assert_eq!(found(|it| it.derp_port = Some(8443)), disagrees("DERP port"));
        assert_eq!(found(|it| it.stun_port = Some(3479)), disagrees("STUN port"));
        assert_eq!(
            found(|it| *it = MapServer { region: 900, ..MapServer::default() }),
            [(Kind::RegionTaken, "t".into())]
        );
        assert_eq!(found(|it| *it = MapServer::default()), [(Kind::NotInMap, "t".into())]);
    }
}
