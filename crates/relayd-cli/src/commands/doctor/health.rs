//! What only the relay itself knows: its problems, mesh links, tailnets and host.

use relayd_wire::finding::Finding;
use relayd_wire::status::{Status, Tailnet};

use super::report::Report;
use relayd_wire::finding::Severity;

fn is_raised(status: &Status, check: &str) -> bool {
    status.problems.iter().any(|problem| problem.check == check)
}

/// What the host could do better, which is no problem yet.
pub fn advice(status: &Status) -> impl Iterator<Item = &Finding> {
    status
        .host
        .iter()
        .filter(|finding| finding.severity >= Severity::Warn && !is_raised(status, &finding.check))
}

pub fn check(report: &mut Report, status: &Status) {
    for problem in &status.problems {
        report.add(problem.clone());
    }
    if status.mesh.is_empty() {
        report.skip("mesh", "no peer is configured");
    }
    for link in status.mesh.iter().filter(|link| link.problem.is_none()) {
        let outcome = if link.state == "connecting" { Severity::Warn } else { Severity::Ok };
        let address = link.address.map(|address| format!(" at {address}")).unwrap_or_default();
        report.note(outcome, "mesh", format!("{}{address}: {}", link.peer, link.state));
    }
    if status.tailnets.is_empty() {
        report.skip("tailnet", "none is configured, so stock clients use DERP and never the peer relay");
        report.skip("DERP map", "without a tailnet the relay cannot see what its control server publishes");
    }
    for tailnet in &status.tailnets {
        check_tailnet(report, status, tailnet);
    }
    for finding in
        status.host.iter().filter(|finding| finding.severity < Severity::Warn).chain(advice(status))
    {
        report.add(finding.clone());
    }
}

fn check_tailnet(report: &mut Report, status: &Status, tailnet: &Tailnet) {
    let Tailnet { name, state, peers, problem, missing_grant, warnings, listed_in, .. } = tailnet;
    if state != "connected" {
        if problem.is_none() && !is_raised(status, "tailnet") {
            report.warn("tailnet", format!("{name} is still connecting. Try again in a moment."));
        }
        return;
    }
    if warnings.is_empty() {
        report.pass("tailnet", format!("{name} is connected, and has {peers} other nodes"));
    }
    match listed_in {
        Some(region) => report.pass("DERP map", format!("that of {name} has this relay in region {region}")),
        None if is_raised(status, "DERP map") => {}
        None if status.listeners.derp.or(status.listeners.stun).is_none() => report.skip("DERP map", "DERP is off"),
        None => report.warn(
            "DERP map",
            format!("that of {name} is not what `relayd derp-map` prints. Unless nodes arrive by it, this fails soon."),
        ),
    }
    match missing_grant {
        _ if status.listeners.peer_relay.is_none() => report.skip("grant", "the peer relay is off"),
        Some(_) => {}
        None => report.pass("grant", format!("the policy of {name} lets nodes use the peer relay")),
    }
}
