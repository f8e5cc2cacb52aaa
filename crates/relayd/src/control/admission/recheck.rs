//! Checks admitted keys again, and ends the traffic of those that were revoked.

use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::admission::{RECHECK_ROUND, RUNNING_RECHECKS};
use relayd_common::limits::derp::LOGIN;
use relayd_derp::Close;
use relayd_sessions::{Account, AdmittedBy, Pass, Review, Revocation};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use super::decide::{Decision, Finding, conclude, gather};
use super::ledger::Occasion;
use super::outcome::Outcome;
use super::service::Admission;
use crate::dataplane::udp::UdpService;
use crate::{Applicant, NodeKey};

impl Admission {
    /// Runs one round after another. New sources end a round, and get one with no pauses.
    pub async fn keep_checking(self: Arc<Self>) {
        let mut length = RECHECK_ROUND;
        loop {
            length = tokio::select! {
                () = round(&self, length) => RECHECK_ROUND,
                () = self.replaced.notified() => Duration::ZERO,
            };
        }
    }

    #[cfg(feature = "tailnet")]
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
        let Ok(findings) = timeout(LOGIN, asked).await else { continue };
        admission.derp.follow_tenant(&account, || match conclude(&sources, &findings) {
            Decision::Admit(renewed) => {
                account.set_machine(admission.machine_of(&key));
                review.renew(address, &renewed);
            }
            Decision::Refuse { why } => {
                if revokes(&findings, &pass, sources.require_all)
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
fn revokes(findings: &[Finding], pass: &Pass, require_all: bool) -> bool {
    let mut denials = findings.iter().filter(|finding| finding.outcome == Outcome::Denied);
    let unanimous = !findings.is_empty() && denials.clone().count() == findings.len();
    unanimous || denials.any(|denial| require_all || denial.source == pass.source)
}

fn carry_out(admission: &Admission, key: &NodeKey, revocation: &Revocation) {
    revocation.connections.iter().for_each(|connection| admission.derp.close(connection, Close::Revoked));
    if revocation.is_total {
        admission.peer_relay.disconnect(key);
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
