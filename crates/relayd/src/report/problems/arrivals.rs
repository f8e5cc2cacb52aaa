//! Whether a tailnet's nodes reach DERP and STUN, as its DERP map should make them.

use std::collections::HashMap;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::problems::{ANSWER_TIME, LOOK};
use relayd_wire::finding::Finding;

use super::finding::Kind;
use super::map::{Comparison, Excuse};
use crate::control::directory::TailnetView;

/// How long nodes may take to arrive after a start, a change of the DERP map, or coming online.
pub(super) const ARRIVAL_TIME: Duration = Duration::from_secs(20);
/// How long nodes may send without asking STUN. A busy one asks every 20 to 26 s.
const STUN_SILENCE: Duration = Duration::from_secs(40);

/// The DERP connections of one tailnet's nodes.
#[derive(Clone, Copy, Default)]
pub(super) struct Members {
    /// When the newest was made. `None` if there is none.
    pub newest: Option<Moment>,
    /// From those whose home is here.
    pub packets: u64,
}

pub(super) struct Evidence {
    pub now: Moment,
    pub members: Members,
    pub last_stun: Moment,
    /// Then nodes may be at another server of the region.
    pub is_meshed: bool,
}

/// What is remembered of one tailnet from look to look.
#[derive(Default)]
pub(super) struct Watch {
    /// The region in which the map has this relay, if its entry is right or is known to work.
    pub listed_in: Option<u32>,
    /// When each difference in the map was first seen, by its words.
    differences: HashMap<String, Moment>,
    absent_since: Option<Moment>,
    arrivals: u64,
    packets: u64,
    /// The start and the end of the latest run of looks in which nodes had sent.
    busy: [Moment; 2],
    /// A time after which a STUN request was due.
    stun_due: Option<Moment>,
}

impl Watch {
    pub fn look(
        &mut self,
        view: &TailnetView,
        comparison: Comparison<'_>,
        evidence: &Evidence,
    ) -> Vec<Finding> {
        let Evidence { now, members, last_stun, is_meshed } = *evidence;
        let tailnet = &view.name;
        let (mut findings, is_in_doubt) = self.unexcused(comparison.differences, evidence);
        self.listed_in = comparison.listed.filter(|_| !is_in_doubt).map(|server| server.region);
        self.note_stun_demand(view, evidence);
        let Some(listed) = comparison.listed.filter(|_| !is_in_doubt && !is_meshed) else {
            self.absent_since = None;
            return findings;
        };

        let is_only_region = view.servers.iter().all(|server| server.region == listed.region);
        let expected = if is_only_region { view.online } else { listed.at_home };
        let is_absent = expected > 0 && members.newest.is_none();
        self.absent_since = is_absent.then(|| self.absent_since.unwrap_or(now));
        if let Some(port) =
            listed.derp_port.filter(|_| self.absent_since.is_some_and(|at| now.since(at) >= ARRIVAL_TIME))
        {
            findings.push(Kind::NoTcp.failure(
                tailnet,
                format!("{expected} nodes of {tailnet} are online and should be at home here, and none is connected"),
                &format!("A firewall or a port forward keeps TCP from {} port {port}.", listed.host),
                "Let that port in, at the host and at its provider. `relayd doctor URL` on another host tests it.",
            ));
        }
        let is_overdue = self.stun_due.is_some_and(|due| last_stun < due && now.since(due) >= ARRIVAL_TIME);
        if let Some(port) = listed.stun_port.filter(|_| is_overdue && view.online > 0) {
            findings.push(Kind::NoStun.warning(
                tailnet,
                format!("nodes of {tailnet} have started or are sending, and none asks STUN"),
                &format!("A firewall keeps UDP from port {port}, or every node's network blocks UDP, so they find no direct path."),
                "Let that port in, at the host and at its provider.",
            ));
        }
        findings
    }

    /// The differences that stand, and whether any is still unexcused.
    fn unexcused(
        &mut self,
        differences: Vec<(Finding, Excuse)>,
        evidence: &Evidence,
    ) -> (Vec<Finding>, bool) {
        let now = evidence.now;
        let before = std::mem::take(&mut self.differences);
        let mut findings = Vec::new();
        let mut is_in_doubt = false;
        for (finding, excuse) in differences {
            let since = before.get(&finding.seen).copied().unwrap_or(now);
            self.differences.insert(finding.seen.clone(), since);
            // Nodes may act on a map before the next look does, or before control answers after a start.
            let published =
                if since.since(Moment::BOOT) < ARRIVAL_TIME { Moment::BOOT } else { since - LOOK };
            let is_excused = match excuse {
                Excuse::None => false,
                Excuse::TcpArrival => evidence.members.newest >= Some(published),
                Excuse::StunRequest => evidence.last_stun > since,
            };
            is_in_doubt |= !is_excused;
            if !is_excused && (excuse == Excuse::None || now.since(since) >= ANSWER_TIME) {
                findings.push(finding);
            }
        }
        (findings, is_in_doubt)
    }

    /// An idle node asks no STUN, so silence counts only after one has started, or while they send.
    fn note_stun_demand(&mut self, view: &TailnetView, &Evidence { now, members, last_stun, .. }: &Evidence) {
        self.stun_due.take_if(|due| last_stun >= *due);
        // A control server's restart also brings nodes online, so this counts only if STUN never worked.
        if std::mem::replace(&mut self.arrivals, view.arrivals) < view.arrivals && last_stun == Moment::START
        {
            self.stun_due.get_or_insert(now);
        }
        if std::mem::replace(&mut self.packets, members.packets) < members.packets {
            let [start, end] = self.busy;
            self.busy = [if now.since(end) <= 2 * LOOK { start } else { now }, now];
            if now.since(self.busy[0].max(last_stun)) >= STUN_SILENCE {
                self.stun_due.get_or_insert(now - ARRIVAL_TIME);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::directory::MapServer;

    /// The kinds that stand after a minute of looks. `evidence` is given the number of each.
    fn after_a_minute(
        excuse: Option<Excuse>,
        evidence: impl Fn(u64, Moment) -> (Members, Moment),
    ) -> Vec<Kind> {
        let server = MapServer { derp_port: Some(443), stun_port: Some(3478), ..MapServer::default() };
        let view = TailnetView { servers: vec![server], online: 2, ..TailnetView::default() };
        let mut watch = Watch::default();
        let looks = (0..12).map(|number| {
            let now = Moment::BOOT + LOOK * (100 + number);
            let (members, last_stun) = evidence(number.into(), now);
            let differences =
                Vec::from_iter(excuse.map(|it| (Kind::MapDisagrees.failure("", "", "", ""), it)));
            let comparison = Comparison { listed: view.servers.first(), differences };
            watch.look(&view, comparison, &Evidence { now, members, last_stun, is_meshed: false })
        });
        looks.fold(Vec::new(), |_, last| last).iter().filter_map(Kind::of).collect()
    }

    #[test]
    fn idle_nodes_raise_nothing_and_absent_or_deaf_ones_do() {
        let sent = |packets| Members { newest: Some(Moment::BOOT), packets };
        assert_eq!(after_a_minute(None, |_, _| (sent(7), Moment::START)), []);
        assert_eq!(after_a_minute(None, |number, now| (sent(number), now - 5 * LOOK)), []);
        assert_eq!(after_a_minute(None, |number, _| (sent(number), Moment::BOOT)), [Kind::NoStun]);
        assert_eq!(after_a_minute(None, |_, now| (Members::default(), now)), [Kind::NoTcp]);
    }

    #[test]
    fn only_a_node_that_came_by_the_new_map_excuses_it_and_never_a_wrong_pin() {
        let since = |newest| (Members { newest: Some(newest), packets: 0 }, Moment::START);
        assert_eq!(after_a_minute(Some(Excuse::TcpArrival), |_, now| since(now)), []);
        assert_eq!(
            after_a_minute(Some(Excuse::TcpArrival), |_, _| since(Moment::BOOT)),
            [Kind::MapDisagrees]
        );
        assert_eq!(after_a_minute(Some(Excuse::None), |_, now| since(now)), [Kind::MapDisagrees]);
    }
}
