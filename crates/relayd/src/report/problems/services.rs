//! What the services themselves know to be wrong.

use relayd_common::Moment;
use relayd_common::limits::operator::CERTIFICATE_OVERDUE;
use relayd_common::limits::problems::{ANSWER_TIME, RECENT};
use relayd_common::text::size;
use relayd_sessions::ledger::{Month, Quota};
use relayd_wire::finding::Finding;

use super::arrivals::ARRIVAL_TIME;
use super::finding::{Kind, list};
use crate::base::identity::CertificateHealth;
use crate::base::ledger::Trouble;
use crate::control::mesh::Health;
use crate::report::snapshot::Snapshot;
use crate::{MeshLink, TailnetSession};

pub(super) fn certificate(
    CertificateHealth { valid, misses, renewal_error }: CertificateHealth,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let kind = Kind::Certificate;
    let cause = renewal_error
        .as_ref()
        .map_or("It was not renewed.".into(), |error| format!("Renewal fails: {error}."));
    let fix = "Renew it. relayd takes up new files by itself.";
    match valid {
        Some(valid) if valid.contains(&0) => {
            let seen = format!("the certificate has {:.1} days left", valid.end as f64 / 86_400.0);
            let is_late = (valid.end as f64) < CERTIFICATE_OVERDUE * (valid.end - valid.start) as f64;
            findings
                .extend((is_late || renewal_error.is_some()).then(|| kind.warning("end", seen, &cause, fix)));
        }
        Some(valid) if valid.start > 0 => findings.push(kind.failure(
            "start",
            "the certificate is not valid yet, so clients refuse DERP",
            "This host's clock, or its issuer's, is wrong.",
            "Correct the clock.",
        )),
        Some(_) => findings.push(kind.failure(
            "none",
            "the certificate has expired, so clients refuse DERP",
            &cause,
            fix,
        )),
        None => {
            let cause = renewal_error
                .map_or("The first order is under way.".into(), |error| format!("The order fails: {error}."));
            let fix = "Check that the name leads here, and that TCP port 443 or 80 is open.";
            return vec![kind.failure(
                "none",
                "there is no certificate yet, so clients refuse DERP",
                &cause,
                fix,
            )];
        }
    }
    findings.extend(misses.map(|host| {
        kind.failure(
            "name",
            format!("the certificate does not name {host}"),
            "It was issued for another name, so clients that dial this one refuse DERP.",
            "Use a certificate for the hostname, or set hostname to a name that it has.",
        )
    }));
    findings
}

fn mesh(links: &[MeshLink], health: &Health) -> Vec<Finding> {
    const CUT_OFF: &str = "Clients of the two servers cannot reach each other.";
    let linked = links.iter().filter(|link| link.state == "up").count();
    let is_whole = health.is_whole;
    let mut findings = Vec::new();
    // The map's address of a server need not work from here, if another does.
    for link in links
        .iter()
        .filter(|link| !is_whole || link.address.is_none_or(|it| !health.unconfigured.contains(&it)))
    {
        let name = link.address.map_or(link.peer.clone(), |address| format!("{} at {address}", link.peer));
        findings.extend(link.problem.as_ref().map(|problem| {
            Kind::Mesh.failure(
                &name,
                format!("the mesh link to {name} is down: {problem}"),
                CUT_OFF,
                "relayd keeps trying.",
            )
        }));
    }
    if !is_whole && links.iter().all(|link| link.state != "connecting") {
        let seen = format!(
            "the DERP map has {} servers in this region, and the mesh reaches {linked} of the others",
            health.in_map
        );
        let fix = if health.has_key {
            "Start the others, or take them out of the map."
        } else {
            "Give all the same mesh-key-file."
        };
        findings.push(Kind::RegionSplit.failure("map", seen, CUT_OFF, fix));
    }
    for ip in health.one_way.iter().map(|address| address.ip()) {
        let seen = format!("the server at {ip} has a mesh link to this one, and this one has none back");
        findings.push(Kind::RegionSplit.failure(
            ip,
            seen,
            "Clients here cannot reach those there.",
            "Add it to mesh-with.",
        ));
    }
    findings
}

pub(super) fn of_snapshot(snapshot: &Snapshot) -> Vec<Finding> {
    let sessions = &snapshot.sessions;
    let mut findings = Vec::new();
    for verifier in &snapshot.verifiers_down {
        let cause = "New nodes cannot be checked.";
        findings.push(Kind::Verifier.failure(
            verifier,
            format!("{verifier} is down"),
            cause,
            "Start it; the log has its answer.",
        ));
    }
    findings.extend(snapshot.quotas.iter().map(quota));
    findings.extend(store(&snapshot.store));
    let [dropped, _] = &snapshot.unlisted_keys;
    findings.extend((!dropped.is_empty()).then(|| {
        Kind::NodesHidden.warning(
            "",
            format!("keys that a netmap no longer lists keep trying to log in: {}", list(dropped)),
            "If they are still your nodes, the policy hides them from the relay.",
            "Give those nodes a grant to the relay.",
        )
    }));
    findings.extend(mesh(&sessions.mesh, &snapshot.mesh));
    findings.extend(snapshot.database.iter().flatten().map(|problem| {
        Kind::Database.failure(
            "",
            format!("the shared database cannot be used: {problem}"),
            "The relay goes on with the quotas and kicks that it last knew, and keeps its own counts until then.",
            "Check PostgreSQL and the database option. relayd keeps trying.",
        )
    }));
    findings.extend(snapshot.is_draining.then(|| {
        Kind::Draining.warning(
            "",
            "the relay is draining",
            "It takes no DERP clients.",
            "Stop it, or run `relayd drain --undo`.",
        )
    }));
    let has_settled = snapshot.at.since(Moment::BOOT) >= ARRIVAL_TIME;
    for session in &sessions.tailnets {
        findings.extend(tailnet(session, snapshot.facts.addresses.peer_relay.is_some(), has_settled));
    }
    for port in &sessions.forwarded_ports {
        let seen = match port.address {
            None if has_settled => {
                format!("{}, the target of {}, does not resolve", port.target, port.listen)
            }
            Some(address) if port.is_silent => {
                format!(
                    "clients call at {}, and its target {} does not answer at {address}",
                    port.listen, port.target
                )
            }
            _ => continue,
        };
        let cause = "The target is down, a firewall is in the way, or it does not know these clients' keys.";
        findings.push(Kind::SilentTarget.warning(
            port.listen,
            seen,
            cause,
            "Check its name, its port and its peers.",
        ));
    }
    if !snapshot.needs_restart.is_empty() {
        let seen =
            format!("changes wait for a restart: {}", snapshot.needs_restart.join(", ").replace('_', "-"));
        findings.push(Kind::Restart.warning(
            "",
            seen,
            "A reload cannot apply them.",
            "Restart relayd, or undo them and reload.",
        ));
    }
    findings
}

fn quota(Quota { whose, used, bytes, month }: &Quota) -> Finding {
    let (name, fix) = (whose.as_deref().unwrap_or("the relay"), "Raise it, and run `relayd reload`.");
    let seen = format!("{name} has used {} of a monthly quota of {}", size(*used), size(*bytes));
    let next = Month { year: month.year + u16::from(month.number / 12), number: month.number % 12 + 1 };
    let until = format!("only disco passes until {next}-01, 00:00 UTC.");
    if used < bytes {
        return Kind::QuotaLow.warning(name, seen, &format!("Once it is used up, {until}"), fix);
    }
    let finding = if whose.is_none() { Kind::failure } else { Kind::warning };
    finding(Kind::Quota, name, seen, &format!("It is used up, so {until}"), fix)
}

fn store(Trouble { unwritable, damaged }: &Trouble) -> impl Iterator<Item = Finding> {
    let unstored = unwritable.iter().map(|cause| {
        Kind::Unstored.warning(
            "",
            format!("usage, kicks and flows are not being stored: {cause}"),
            "Traffic and counting go on, but a restart would lose what has changed since.",
            "Make room in the state directory, and see that relayd may write there.",
        )
    });
    unstored.chain(damaged.iter().map(|path| {
        Kind::Damaged.warning(
            path,
            format!("a damaged file was set aside as {path}"),
            "What could be read of it still counts. The rest of its usage, kicks and flows is lost.",
            "Restore a backup while relayd is stopped, or accept the loss. Then move that file away.",
        )
    }))
}

fn tailnet(session: &TailnetSession, has_peer_relay: bool, has_settled: bool) -> Vec<Finding> {
    let TailnetSession { name, state, home_region, problem, missing_grant, warnings, .. } = session;
    if *state != "connected" {
        let seen = format!("the tailnet {name} is in the state {state}");
        let cause = "The relay hears of no new node and no removal.";
        let fix = problem.as_deref().unwrap_or("Check that this host reaches the control server.");
        return Vec::from_iter(
            (problem.is_some() || has_settled).then(|| Kind::Tailnet.failure(name, seen, cause, fix)),
        );
    }
    let mut findings = Vec::new();
    if has_peer_relay && has_settled && home_region.is_none() {
        findings.push(Kind::Tailnet.failure(
            format!("{name} home"),
            format!("the relay has no home region in {name}, so nodes cannot ask for endpoints"),
            "No server of the DERP map answers this host; the log says why.",
            "Check the DERP map.",
        ));
    }
    if !warnings.is_empty() {
        let seen = format!("the netmap of {name} shows a fault in the relay's node");
        findings.push(Kind::Tailnet.warning(
            format!("{name} node"),
            seen,
            "Control says so:",
            &warnings.join("; "),
        ));
    }
    findings.extend(missing_grant.filter(|_| has_peer_relay).map(|fix| {
        Kind::NoGrant.failure(
            name,
            format!("no node of {name} may use the peer relay"),
            "The policy grants none.",
            fix,
        )
    }));
    findings
}

/// `calls` has the first and the latest call that the member has not answered.
pub(super) fn hub_member(name: &str, [first, latest]: [Moment; 2], now: Moment) -> Option<Finding> {
    (latest.since(first) >= ANSWER_TIME && now.since(latest) < RECENT).then(|| {
        Kind::SilentMember.warning(
            name,
            format!("the hub's member {name} is being called, and does not answer"),
            "It is offline, sends no keep-alives, or does not know the caller's key.",
            "Give its peers the hub as Endpoint, and PersistentKeepalive = 25.",
        )
    })
}
