//! Asks the sources about one key, and adds up their answers.

use std::sync::Arc;

use relayd_common::Reason;
use relayd_sessions::{AdmittedBy, Pass};
use relayd_wire::status::{CHECK_FAILED, VERIFIER_DOWN};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::ledger::{Answer, Occasion};
use super::outcome::{Kind, Outcome};
use super::service::Admission;
use super::sources::{Method, Source, Sources};
use crate::{Applicant, Verdict};

const TOO_BUSY: &str = "this relay is too busy to check this node just now. Try again in a moment.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Admit(Pass),
    Refuse { why: String },
}

/// What one source made of one key.
pub(super) struct Finding {
    pub source: u64,
    pub outcome: Outcome,
    kind: Kind,
    tenant: Option<Arc<str>>,
    /// The hook's own words.
    why: Option<String>,
    /// The relay itself could not ask.
    is_busy: bool,
}

impl Finding {
    fn new(source: &Source, outcome: Outcome) -> Self {
        Self {
            source: source.id,
            outcome,
            kind: source.kind,
            tenant: source.tenant.clone(),
            why: None,
            is_busy: false,
        }
    }

    /// `listed` is the source's entry for the key, which may name a tenant.
    fn of_entry(source: &Source, listed: Option<Option<Arc<str>>>) -> Self {
        let Some(tenant) = listed else { return Self::new(source, Outcome::Denied) };
        Self { tenant: tenant.or_else(|| source.tenant.clone()), ..Self::new(source, Outcome::Allowed) }
    }

    pub fn is_unlisted_by_tailnets(&self) -> bool {
        (self.kind, self.outcome) == (Kind::Tailnet, Outcome::Denied)
    }

    fn admitted_by(&self) -> Option<AdmittedBy> {
        match (self.outcome, self.kind) {
            (Outcome::Denied | Outcome::Unavailable, _) => None,
            (Outcome::FailOpen, _) => Some(AdmittedBy::FailOpen),
            (_, Kind::Tailnet) => Some(AdmittedBy::Netmap),
            _ => Some(AdmittedBy::Vouched),
        }
    }

    /// Whether no other source's answer can matter after this one.
    fn settles(&self, require_all: bool) -> bool {
        if require_all {
            self.outcome == Outcome::Denied
        } else {
            self.admitted_by() > Some(AdmittedBy::FailOpen)
        }
    }

    /// For the client, who learns no path and no URL.
    fn refusal(&self) -> &str {
        match (self.outcome, self.kind) {
            (Outcome::Denied, Kind::Hook) => self.why.as_deref().unwrap_or_default(),
            _ if self.is_busy => TOO_BUSY,
            (_, Kind::Hook) => CHECK_FAILED,
            (_, Kind::Tailnet) => {
                "this relay is private, and its tailnet does not list this node. The policy must let the relay \
                 see the node: give the node a grant to the relay."
            }
            (_, Kind::KeysFile) => {
                "this relay is private, and this node's key is not on its list. Ask its operator to add the key."
            }
            (Outcome::Denied, Kind::VerifyUrl) => {
                "this relay is private, and its admission server does not allow this node."
            }
            (Outcome::Denied, Kind::Tailscaled) => {
                "this relay is private, and its tailscaled does not know this node. The policy must let the \
                 relay's host see the node."
            }
            _ => VERIFIER_DOWN,
        }
    }
}

/// Asks until the matter is settled: first what is in memory, in order, and then all the rest at once.
pub(super) async fn gather(
    admission: &Arc<Admission>,
    sources: &Sources,
    applicant: &Applicant,
    occasion: Occasion,
    awaits_netmap: bool,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut note = |place: usize, finding: Finding| {
        admission.outcomes[finding.kind.index()].add(finding.outcome, 1);
        let settled = finding.settles(sources.require_all);
        findings.push((place, finding));
        settled
    };
    let has_grace = awaits_netmap && !sources.admit_anyone;
    'asking: {
        let mut slow = Vec::new();
        for (place, source) in sources.list.iter().cloned().enumerate() {
            match look_up(admission, &source, applicant, has_grace).map(|finding| note(place, finding)) {
                Some(true) => break 'asking,
                Some(false) => {}
                None => slow.push((place, source)),
            }
        }
        let mut asked = JoinSet::new();
        for (place, source) in slow {
            let admission = admission.clone();
            let applicant = applicant.clone();
            let fail_open = sources.fail_open;
            asked.spawn(
                async move { (place, ask(&admission, &source, applicant, occasion, fail_open).await) },
            );
        }
        while let Some(joined) = asked.join_next().await {
            // With an answer lost, the others must not pass for all of them.
            let Ok((place, finding)) = joined else { return Vec::new() };
            if note(place, finding) {
                break;
            }
        }
    }
    findings.sort_by_key(|(place, _)| *place);
    findings.into_iter().map(|(_, finding)| finding).collect()
}

/// The finding, if it takes no waiting.
fn look_up(
    admission: &Admission,
    source: &Source,
    applicant: &Applicant,
    has_grace: bool,
) -> Option<Finding> {
    match &source.method {
        Method::KeysFile(file) => Some(Finding::of_entry(source, file.entry(&applicant.key))),
        Method::Tailnets => {
            let listed = admission.directory.tenant_of(&applicant.key).map(Some);
            (listed.is_some() || !has_grace).then(|| Finding::of_entry(source, listed))
        }
        Method::Verifier(_) | Method::Hook(_) => None,
    }
}

async fn ask(
    admission: &Admission,
    source: &Source,
    applicant: Applicant,
    occasion: Occasion,
    fail_open: bool,
) -> Finding {
    match source.method.clone() {
        Method::KeysFile(file) => Finding::of_entry(source, file.entry(&applicant.key)),
        Method::Tailnets => {
            Finding::of_entry(source, admission.directory.await_tenant_of(applicant.key).await.map(Some))
        }
        Method::Verifier(verifier) => {
            let ip = applicant.address.ip().to_canonical();
            let outcome = match verifier.ask(applicant.key, ip, occasion, admission.core.clock).await {
                Answer::Allowed => Outcome::Allowed,
                Answer::Denied => Outcome::Denied,
                Answer::Remembered => Outcome::Remembered,
                Answer::Unreachable if fail_open && source.kind == Kind::VerifyUrl => Outcome::FailOpen,
                Answer::Unreachable | Answer::Unavailable => Outcome::Unavailable,
                Answer::Busy => {
                    return Finding { is_busy: true, ..Finding::new(source, Outcome::Unavailable) };
                }
            };
            Finding::new(source, outcome)
        }
        // A task of its own keeps a panic from the other sources.
        Method::Hook(hook) => {
            match AbortOnDropHandle::new(tokio::spawn(async move { hook(applicant).await })).await {
                Ok(Verdict(Ok(tenant))) => Finding::of_entry(source, Some(tenant)),
                Ok(Verdict(Err(why))) => Finding { why: Some(why), ..Finding::new(source, Outcome::Denied) },
                Err(_) => Finding::new(source, Outcome::Unavailable),
            }
        }
    }
}

pub(super) fn conclude(sources: &Sources, findings: &[Finding]) -> Decision {
    let admit = |tenant, admitted_by, source| Decision::Admit(Pass { admitted_by, source, tenant });
    // Where all must agree the weakest answer counts, and elsewhere the strongest.
    let deciding = if sources.require_all {
        findings.iter().min_by_key(|finding| finding.admitted_by())
    } else {
        findings.iter().rev().max_by_key(|finding| finding.admitted_by())
    };
    if let Some(deciding) = deciding
        && let Some(admitted_by) = deciding.admitted_by()
    {
        let first_named = || findings.iter().find_map(|finding| finding.tenant.clone());
        let tenant = if sources.require_all { first_named() } else { deciding.tenant.clone() };
        return admit(tenant, admitted_by, deciding.source);
    }
    if sources.is_open() {
        return admit(None, AdmittedBy::Open, 0);
    }
    // The answer that stands in the way: a denial if all must agree, and else a source that may yet admit.
    let obstacle = if sources.require_all { Outcome::Denied } else { Outcome::Unavailable };
    let refusals = findings.iter().filter(|finding| finding.admitted_by().is_none());
    let telling = refusals.min_by_key(|finding| (finding.outcome != obstacle, finding.kind != Kind::Hook));
    Decision::Refuse { why: telling.map_or(CHECK_FAILED, Finding::refusal).into() }
}
