//! The kinds of problem.

use std::fmt::Display;

use relayd_common::Reason;
use relayd_wire::finding::{Finding, Severity};

/// Problems of one kind that are listed.
pub(super) const PROBLEMS_OF_A_KIND: usize = 10;

relayd_common::reasons! {
    pub(crate) enum Kind {
        MapDisagrees = "derp_map_disagrees",
        NotInMap = "not_in_derp_map",
        RegionTaken = "region_taken",
        NoTcp = "no_tcp_arrivals",
        NoStun = "no_stun_requests",
        NobodyBinds = "peer_relay_unreachable",
        ClientUdp = "client_udp_blocked",
        PrivateAddresses = "private_addresses",
        Gateway = "gateway_hides_clients",
        NodesHidden = "nodes_hidden",
        NoGrant = "no_grant",
        Tailnet = "tailnet",
        SilentMember = "hub_member_silent",
        SilentTarget = "forward_target_silent",
        Certificate = "certificate",
        Verifier = "verifier_down",
        Quota = "over_quota",
        QuotaLow = "quota_nearly_used",
        Unstored = "ledger_not_stored",
        Damaged = "ledger_damaged",
        Mesh = "mesh_link_down",
        RegionSplit = "region_split",
        Database = "database_unreachable",
        Draining = "draining",
        RefusedReload = "reload_refused",
        Restart = "restart_pending",
        Memory = "turning_clients_away",
        UdpDrops = "udp_buffers_overflow",
    }
}

impl Kind {
    pub fn of(finding: &Finding) -> Option<Self> {
        Self::ALL.iter().copied().find(|kind| kind.label() == finding.kind)
    }

    /// The doctor's name for it.
    fn check(self) -> &'static str {
        match self {
            Self::MapDisagrees | Self::NotInMap | Self::RegionTaken => "DERP map",
            Self::NoTcp => "TCP arrivals",
            Self::NoStun => "STUN arrivals",
            Self::NobodyBinds | Self::ClientUdp => "binds",
            Self::PrivateAddresses => "advertise",
            Self::Gateway => "client addresses",
            Self::NodesHidden => "policy",
            Self::NoGrant => "grant",
            Self::Tailnet => "tailnet",
            Self::SilentMember => "hub",
            Self::SilentTarget => "forward",
            Self::Certificate => "certificate",
            Self::Verifier => "verifier",
            Self::Quota | Self::QuotaLow => "quota",
            Self::Unstored | Self::Damaged => "ledger",
            Self::Mesh | Self::RegionSplit => "mesh",
            Self::Database => "database",
            Self::Draining => "drain",
            Self::RefusedReload => "reload",
            Self::Restart => "restart",
            Self::Memory => "memory",
            Self::UdpDrops => "UDP drops",
        }
    }

    /// `subject` tells it from others of its kind, and stays the same while it lasts.
    pub(super) fn warning(
        self,
        subject: impl Display,
        seen: impl Display,
        cause: &str,
        fix: &str,
    ) -> Finding {
        Finding {
            kind: self.label().into(),
            check: self.check().into(),
            age_seconds: 0,
            subject: subject.to_string(),
            severity: Severity::Warn,
            seen: seen.to_string().trim_end_matches('.').to_owned(),
            cause: cause.to_owned(),
            fix: fix.to_owned(),
        }
    }

    pub(super) fn failure(
        self,
        subject: impl Display,
        seen: impl Display,
        cause: &str,
        fix: &str,
    ) -> Finding {
        Finding { severity: Severity::Fail, ..self.warning(subject, seen, cause, fix) }
    }
}

/// The first few, with commas between.
pub(crate) fn list(items: impl IntoIterator<Item: Display>) -> String {
    let mut items = items.into_iter();
    let shown: Vec<_> = items.by_ref().take(PROBLEMS_OF_A_KIND).map(|item| item.to_string()).collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
