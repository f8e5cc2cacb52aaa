//! Admits a login, checks admitted keys again, and ends the traffic of those that were revoked.
//!
//! Both ask the sources with [`gather`], and add their opinions up with [`conclude`]. No reload or revocation can slip past a
//! login that is under way.

use std::sync::Arc;
use std::time::Duration;

use relayd_common::Reason;
use relayd_common::limits::admission::RECHECK_ROUND;
use relayd_common::limits::derp::LOGIN;
use relayd_common::limits::operator::{GUEST_LIFETIME, GUESTS};
use relayd_derp::Close;
use relayd_sessions::{Account, AdmittedBy, Pass, Review, Revocation, Ticket};
use relayd_wire::key::SecretKey;
use relayd_wire::status::{CHECK_FAILED, VERIFIER_DOWN};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::answers::{Answer, Occasion};
use super::service::Admission;
use super::sources::{Kind, Method, Outcome, Source, Sources};
use crate::control::stored_endpoints::RUNNING_RECHECKS;
use crate::dataplane::udp::UdpService;
use crate::{Applicant, NodeKey, Verdict};

impl Admission {
    /// Gives a key that an earlier process had admitted its pass again, so that a later revocation finds it.
    pub async fn readmit(self: &Arc<Self>, applicant: Applicant) -> Option<Arc<Account>> {
        let ticket = Ticket::new(self.core.table.account(applicant.key, None), applicant.address);
        loop {
            let sources = self.sources();
            let opinions = gather(self, &sources, &applicant, Occasion::Recheck, false).await;
            let Decision::Admit(pass) = conclude(&sources, &opinions) else { return None };
            ticket.account().set_machine(self.machine_of(&applicant.key));
            if ticket.grant(Some(pass)) {
                return self.block(ticket.account()).is_none().then(|| ticket.account().clone());
            }
        }
    }

    /// The ticket that the client's shard must redeem, or the words of the refusal. The caller bounds the time.
    pub async fn admit(self: &Arc<Self>, applicant: Applicant, is_mesh_peer: bool) -> Result<Ticket, String> {
        let ticket = Ticket::new(self.core.table.account(applicant.key, None), applicant.address);
        loop {
            let pass = if is_mesh_peer || self.guests.lock().contains(&applicant.key) {
                None
            } else {
                let sources = self.sources();
                let opinions = gather(self, &sources, &applicant, Occasion::Login, true).await;
                match conclude(&sources, &opinions) {
                    Decision::Admit(pass) => Some(pass),
                    Decision::Refuse { why } => {
                        if opinions.iter().any(|opinion| opinion.is_unlisted_by_tailnets()) {
                            let was_admitted = self.dropped.lock().has(&applicant.key);
                            let refused = if was_admitted { &self.dropped } else { &self.unknown };
                            refused.lock().note(&applicant, self.core.clock.now());
                        }
                        return Err(why);
                    }
                }
            };
            let account = ticket.account();
            let is_exempt = pass.is_none();
            let grant = || {
                account.set_machine(self.machine_of(&applicant.key));
                ticket.grant(pass)
            };
            if self.derp.follow_tenant(account, grant) {
                self.dropped.lock().forget(&applicant.key);
                self.unknown.lock().forget(&applicant.key);
                let refusal = self.block(account).filter(|_| !is_exempt);
                return refusal.map_or(Ok(ticket), Err);
            }
        }
    }

    /// The words of the refusal, if the account is blocked.
    fn block(&self, account: &Account) -> Option<String> {
        self.core.ledger.blocks.refusal(&account.who(), self.core.clock.now())
    }
}

// Asks the sources about one key, and adds up their answers.

const TOO_BUSY: &str = "this relay is too busy to check this node just now. Try again in a moment.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Admit(Pass),
    Refuse { why: String },
}

/// What one source made of one key.
pub(super) struct Opinion {
    pub source: u64,
    pub outcome: Outcome,
    kind: Kind,
    tenant: Option<Arc<str>>,
    /// The hook's own words.
    why: Option<String>,
    /// The relay itself could not ask.
    is_busy: bool,
}

impl Opinion {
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
            (_, Kind::Invitation) => {
                "this relay is private, and this key is neither a member's nor that of an open invitation. \
                 `relayd invite NAME` on the relay makes one."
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
) -> Vec<Opinion> {
    let mut opinions = Vec::new();
    let mut note = |place: usize, opinion: Opinion| {
        admission.outcomes[opinion.kind.index()].add(opinion.outcome, 1);
        let settled = opinion.settles(sources.require_all);
        opinions.push((place, opinion));
        settled
    };
    let has_grace = awaits_netmap && !sources.admit_anyone;
    'asking: {
        let mut slow = Vec::new();
        for (place, source) in sources.list.iter().cloned().enumerate() {
            match look_up(admission, &source, applicant, has_grace).map(|opinion| note(place, opinion)) {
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
            let Ok((place, opinion)) = joined else { return Vec::new() };
            if note(place, opinion) {
                break;
            }
        }
    }
    opinions.sort_by_key(|(place, _)| *place);
    opinions.into_iter().map(|(_, opinion)| opinion).collect()
}

/// The opinion, if it takes no waiting.
fn look_up(
    admission: &Admission,
    source: &Source,
    applicant: &Applicant,
    has_grace: bool,
) -> Option<Opinion> {
    match &source.method {
        Method::KeysFile(file) => Some(Opinion::of_entry(source, file.entry(&applicant.key))),
        Method::Members(members) => {
            Some(Opinion::of_entry(source, members.entry(&applicant.key, admission.core.now())))
        }
        Method::Tailnets => {
            let listed = admission.directory.tenant_of(&applicant.key).map(Some);
            (listed.is_some() || !has_grace).then(|| Opinion::of_entry(source, listed))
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
) -> Opinion {
    match source.method.clone() {
        Method::KeysFile(file) => Opinion::of_entry(source, file.entry(&applicant.key)),
        Method::Members(members) => {
            Opinion::of_entry(source, members.entry(&applicant.key, admission.core.now()))
        }
        Method::Tailnets => {
            Opinion::of_entry(source, admission.directory.await_tenant_of(applicant.key).await.map(Some))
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
                    return Opinion { is_busy: true, ..Opinion::new(source, Outcome::Unavailable) };
                }
            };
            Opinion::new(source, outcome)
        }
        // A task of its own keeps a panic from the other sources.
        Method::Hook(hook) => {
            match AbortOnDropHandle::new(tokio::spawn(async move { hook(applicant).await })).await {
                Ok(Verdict(Ok(tenant))) => Opinion::of_entry(source, Some(tenant)),
                Ok(Verdict(Err(why))) => Opinion { why: Some(why), ..Opinion::new(source, Outcome::Denied) },
                Err(_) => Opinion::new(source, Outcome::Unavailable),
            }
        }
    }
}

pub(super) fn conclude(sources: &Sources, opinions: &[Opinion]) -> Decision {
    let admit = |tenant, admitted_by, source| Decision::Admit(Pass { admitted_by, source, tenant });
    // Where all must agree the weakest answer counts, and elsewhere the strongest.
    let deciding = if sources.require_all {
        opinions.iter().min_by_key(|opinion| opinion.admitted_by())
    } else {
        opinions.iter().rev().max_by_key(|opinion| opinion.admitted_by())
    };
    if let Some(deciding) = deciding
        && let Some(admitted_by) = deciding.admitted_by()
    {
        let first_named = || opinions.iter().find_map(|opinion| opinion.tenant.clone());
        let tenant = if sources.require_all { first_named() } else { deciding.tenant.clone() };
        return admit(tenant, admitted_by, deciding.source);
    }
    if sources.is_open() {
        return admit(None, AdmittedBy::Open, 0);
    }
    // The answer that stands in the way: a denial if all must agree, and else a source that may yet admit.
    let obstacle = if sources.require_all { Outcome::Denied } else { Outcome::Unavailable };
    let refusals = opinions.iter().filter(|opinion| opinion.admitted_by().is_none());
    let telling = refusals.min_by_key(|opinion| (opinion.outcome != obstacle, opinion.kind != Kind::Hook));
    Decision::Refuse { why: telling.map_or(CHECK_FAILED, Opinion::refusal).into() }
}

// Checks admitted keys again, and ends the traffic of those that were revoked.

impl Admission {
    /// Runs one round after another. New sources end a round, and get one with no pauses.
    pub async fn keep_checking(self: Arc<Self>) {
        let (mut length, mut retries) = (RECHECK_ROUND, std::pin::pin!(self.keep_retrying()));
        loop {
            length = tokio::select! {
                never = &mut retries => match never {},
                () = round(&self, length) => RECHECK_ROUND,
                () = self.replaced.notified() => Duration::ZERO,
            };
        }
    }

    async fn keep_retrying(&self) -> std::convert::Infallible {
        loop {
            tokio::time::sleep(relayd_common::limits::problems::LOOK).await;
            for source in &self.sources().list {
                if let Method::Verifier(verifier) = &source.method {
                    verifier.clone().retry_if_down(self.core.clock).await;
                }
            }
        }
    }

    pub fn recheck_soon(self: &Arc<Self>, account: Arc<Account>) {
        tokio::spawn(recheck(self.clone(), account));
    }
}

async fn round(admission: &Arc<Admission>, length: Duration) {
    let start = Instant::now();
    let sources = admission.sources();
    let nothing_to_learn = !length.is_zero() && sources.list.is_empty();
    let accounts = if nothing_to_learn { Vec::new() } else { admission.core.table.accounts() };
    // A verifier that hangs must not hold up the keys that were taken out of a file.
    let plan = |account: Arc<Account>| {
        Some((turn(&account.key, length), sources.is_verifier(account.pass()?.source), account.key))
    };
    let mut turns: Vec<_> = accounts.into_iter().filter_map(plan).collect();
    turns.sort_unstable();
    let mut running = JoinSet::new();
    for (turn, _, key) in turns {
        if start.elapsed() < turn {
            sleep_until(start + turn).await;
        }
        if running.len() >= RUNNING_RECHECKS {
            running.join_next().await;
        }
        if let Some(account) = admission.core.table.find(&key) {
            running.spawn(recheck(admission.clone(), account));
        }
    }
    while running.join_next().await.is_some() {}
    sleep_until(start + length).await;
}

/// A key's second in every round. Keys are random, so clients that came in one storm are spread evenly.
fn turn(key: &NodeKey, round: Duration) -> Duration {
    let [high, low, ..] = *key.as_bytes();
    Duration::from_secs((round.as_secs() * u64::from(u16::from_be_bytes([high, low]))) >> u16::BITS)
}

/// Asks about each address that the key is connected from. Mesh peers and the relay's own nodes have no pass, and
/// are left alone.
async fn recheck(admission: Arc<Admission>, account: Arc<Account>) {
    let mut review = Review::begin(account.clone());
    let sources = admission.sources();
    let key = account.key;
    while let Some((address, pass)) = review.next_address() {
        let applicant = Applicant { key, address, app_name: None };
        // Waiting for the netmap suits a newcomer, and a node that it dropped a moment ago. Nobody else.
        let asked = gather(
            &admission,
            &sources,
            &applicant,
            Occasion::Recheck,
            pass.admitted_by == AdmittedBy::Netmap,
        );
        let Ok(opinions) = timeout(LOGIN, asked).await else { continue };
        admission.derp.follow_tenant(&account, || match conclude(&sources, &opinions) {
            Decision::Admit(renewed) => {
                account.set_machine(admission.machine_of(&key));
                review.renew(address, &renewed);
            }
            Decision::Refuse { why } => {
                if revokes(&opinions, &pass, sources.require_all)
                    && let Some(revocation) = review.revoke(address, Close::Revoked)
                {
                    let machine = account.machine().map(tracing::field::display);
                    tracing::info!(%key, machine, %address, ?why, "client revoked");
                    if pass.admitted_by == AdmittedBy::Netmap {
                        admission.dropped.lock().note(&applicant, admission.core.clock.now());
                    }
                    carry_out(&admission, &key, &revocation);
                }
            }
        });
    }
}

/// An outage revokes nobody, but neither does it shield a key from the source that it relied on.
fn revokes(opinions: &[Opinion], pass: &Pass, require_all: bool) -> bool {
    let mut denials = opinions.iter().filter(|opinion| opinion.outcome == Outcome::Denied);
    let unanimous = !opinions.is_empty() && denials.clone().count() == opinions.len();
    unanimous || denials.any(|denial| require_all || denial.source == pass.source)
}

fn carry_out(admission: &Admission, key: &NodeKey, revocation: &Revocation) {
    for connection in &revocation.connections {
        admission.derp.close(connection, Close::Revoked);
    }
    if revocation.is_total {
        admission.peer_relay.disconnect(key);
    }
}

// Short-lived keys with which `relayd doctor` tests a private relay.

impl Admission {
    /// `None` while there are too many. The relay makes the keys, so that nobody's own key can be let in this way.
    pub fn add_guests(self: &Arc<Self>) -> Option<[SecretKey; 2]> {
        let secrets = [(); 2].map(|()| SecretKey::generate());
        let keys = secrets.each_ref().map(SecretKey::node_key);
        let mut guests = self.guests.lock();
        if guests.len() + keys.len() > GUESTS {
            return None;
        }
        guests.extend(keys);
        tracing::info!(?keys, "guests are admitted for {GUEST_LIFETIME:?}");
        tokio::spawn(self.clone().expire_guests(keys));
        Some(secrets)
    }

    async fn expire_guests(self: Arc<Self>, keys: [NodeKey; 2]) {
        tokio::time::sleep(GUEST_LIFETIME).await;
        self.guests.lock().retain(|key| !keys.contains(key));
        for key in &keys {
            self.derp.close_key(key, Close::Revoked);
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn turns_fill_a_round_evenly() {
        let mut random = StdRng::seed_from_u64(1);
        let mut seconds = vec![0; RECHECK_ROUND.as_secs() as usize];
        for _ in 0..seconds.len() * 100 {
            seconds[turn(&NodeKey::from_bytes(random.random()), RECHECK_ROUND).as_secs() as usize] += 1;
        }
        assert!(seconds.iter().all(|keys| (50..150).contains(keys)), "{seconds:?}");
        assert_eq!(turn(&NodeKey::from_bytes([255; 32]), Duration::ZERO), Duration::ZERO);
    }
}
