//! What only the relay itself knows: its verifiers, quotas, mesh links, tailnets and host.

use relayd_wire::status::{Condition, MeshLink, Status, Tailnet};

use super::report::{Outcome, Report};
use crate::commands::format::size;

/// A line for each warning and failure.
pub fn problems(status: &Status) -> Vec<String> {
    let mut report = Report::new(true);
    check(&mut report, status);
    let bad = report
        .findings
        .into_iter()
        .filter(|finding| matches!(finding.outcome, Outcome::Warn | Outcome::Fail));
    bad.map(|finding| format!("{}: {}", finding.check, finding.detail)).collect()
}

pub fn check(report: &mut Report, status: &Status) {
    if status.certificate_days_left.is_some_and(|days| days <= 0.0) {
        report.fail(
            "certificate",
            "there is no valid one, so clients refuse DERP. Renew it; for ACME see the log.",
        );
    }
    for verifier in &status.verifiers_down {
        report.fail(
            "verifier",
            format!("{verifier} is down, so new nodes cannot be checked. The log says why."),
        );
    }
    let tenants = status.tenants.iter().map(|tenant| (Outcome::Warn, tenant.name.as_str(), &tenant.usage));
    for (outcome, whose, usage) in [(Outcome::Fail, "the relay", &status.usage)].into_iter().chain(tenants) {
        if let Some(quota) = usage.quota.filter(|&quota| usage.bytes >= quota).map(size) {
            report.note(
                outcome,
                "quota",
                format!("{whose} has used this month's {quota}. Raise it and send SIGHUP."),
            );
        }
    }
    if status.mesh.is_empty() {
        report.skip("mesh", "no peer is configured");
    }
    status.mesh.iter().for_each(|link| check_link(report, link));
    if status.tailnets.is_empty() {
        report.skip("tailnet", "none is configured, so stock clients use DERP and never the peer relay");
    }
    status
        .tailnets
        .iter()
        .for_each(|tailnet| check_tailnet(report, tailnet, status.listeners.peer_relay.is_some()));
    for Condition { name, summary, problem } in &status.host {
        match problem {
            None => report.pass(name, summary),
            Some(problem) => report.warn(name, format!("{summary}. {problem}")),
        }
    }
}

fn check_link(report: &mut Report, MeshLink { peer, address, state, problem }: &MeshLink) {
    let link = address.map_or(peer.clone(), |address| format!("{peer} at {address}"));
    match (state.as_str(), problem) {
        (_, Some(problem)) => report.fail("mesh", format!("{link}: {problem}")),
        ("connecting", _) => {
            report.warn("mesh", format!("{link} is still connecting. Try again in a moment."))
        }
        _ => report.pass("mesh", format!("{link}: {state}")),
    }
}

fn check_tailnet(report: &mut Report, tailnet: &Tailnet, has_peer_relay: bool) {
    let Tailnet { name, state, peers, home_region, login_url, problem, missing_grant, warnings } = tailnet;
    let login = login_url.as_ref().map(|url| format!("Log the relay in at {url}"));
    let advice = problem.clone().or(login).unwrap_or_else(|| "Try again in a moment.".into());
    match (state.as_str(), home_region) {
        ("connected", None) if has_peer_relay => {
            let fix = "Check that the DERP map has a region that this host can reach; the log has the cause.";
            report.fail(
                "tailnet",
                format!("{name} has no home region, so nodes cannot ask for endpoints. {fix}"),
            );
        }
        ("connected", _) if !warnings.is_empty() => {
            report.warn("tailnet", format!("{name}: {}", warnings.join("; ")))
        }
        ("connected", _) => {
            report.pass("tailnet", format!("{name} is connected, and has {peers} other nodes"))
        }
        ("connecting", _) => return report.warn("tailnet", format!("{name} is still connecting. {advice}")),
        _ => return report.fail("tailnet", format!("{name} is {state}: {advice}")),
    }
    match missing_grant {
        _ if !has_peer_relay => report.skip("grant", "the peer relay is off"),
        Some(fix) => report.fail("grant", format!("no node of {name} may use the peer relay. {fix}")),
        None => report.pass("grant", format!("the policy of {name} lets nodes use the peer relay")),
    }
}
