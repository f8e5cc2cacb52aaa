//! What the host does to the relay. Only the relay's own process sees its limits and its network namespace.

use relayd_wire::finding::{Finding, Severity};

use crate::report::problems::{Kind, list};
use crate::report::snapshot::Snapshot;

/// An open-file limit below this gets a warning.
const FEW_FILES: f64 = 8192.0;
/// The part of that limit above which its use gets one.
const FILES_NEARLY_USED: f64 = 0.8;

pub(super) fn conditions(snapshot: &Snapshot) -> Vec<Finding> {
    let raised = |kind| snapshot.problems.iter().find(|problem| Kind::of(problem) == Some(kind)).cloned();
    let overflows = snapshot.stats.drops.iter().filter(|row| row.reason.ends_with("_buffer_full"));
    let overflows =
        format!("{} datagrams found a socket's buffer full", overflows.map(|row| row.packets).sum::<u64>());
    let none_hidden = || match list(&snapshot.seen_at) {
        none if none.is_empty() => Finding {
            severity: Severity::Skip,
            ..Finding::new("client addresses", "no client of another host is here to look at", None)
        },
        services => {
            Finding::new("client addresses", format!("none appears as a default gateway at {services}"), None)
        }
    };

    let mut conditions = snapshot.facts.conditions.clone();
    conditions.extend(raised(Kind::Restart));
    conditions.extend([
        snapshot.kernel.clone(),
        Finding::new("UDP offload", snapshot.offloads.clone(), None),
        Finding::new("UDP drops", overflows, raised(Kind::UdpDrops).and_then(|raised| raised.advice())),
        open_files(snapshot.process.open_files, snapshot.process.file_limit),
        snapshot.room.clone(),
        raised(Kind::Gateway).unwrap_or_else(none_hidden),
    ]);
    conditions.extend(of_strangers(snapshot));
    conditions
}

/// What may be a fault or the work of any stranger. It is advice for whoever looks, and raises no problem.
fn of_strangers(snapshot: &Snapshot) -> Vec<Finding> {
    let mut conditions = Vec::new();
    if let [_, unknown] = &snapshot.unlisted_keys
        && !unknown.is_empty()
    {
        let seen = format!("keys that no netmap lists keep trying to log in: {}", list(unknown));
        let fix = "If they are your nodes, the policy hides them from the relay: give them a grant to it.";
        conditions.push(Finding::new("policy", seen, Some(fix.into())));
    }
    for port in snapshot.sessions.forwarded_ports.iter().filter(|port| port.ignores_newcomers) {
        let seen =
            format!("someone calls at {}, and its target {} does not answer", port.listen, port.target);
        let fix = "If that is your client, check the target's name, its port and its peers.";
        conditions.push(Finding::new("forward", seen, Some(fix.into())));
    }
    conditions
}

fn open_files(open: Option<f64>, limit: Option<f64>) -> Finding {
    let fix = "Each client needs one. Raise LimitNOFILE in the unit, or the container's nofile ulimit.";
    match open.zip(limit) {
        Some((open, limit)) => {
            let is_short = limit < FEW_FILES || open > FILES_NEARLY_USED * limit;
            Finding::new("open files", format!("{open} of {limit}"), is_short.then(|| fix.into()))
        }
        None => {
            Finding::new("open files", "unknown", Some(format!("None is left, or /proc is hidden. {fix}")))
        }
    }
}
