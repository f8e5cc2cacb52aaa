//! Admits one login, in a way that no reload or revocation can slip past.

use std::sync::Arc;

use relayd_sessions::{Account, Ticket};

use super::decide::{Decision, conclude, gather};
use super::ledger::Occasion;
use super::service::Admission;
use crate::Applicant;

impl Admission {
    /// Gives a key that an earlier process had admitted its pass again, so that a later revocation finds it.
    pub async fn readmit(self: &Arc<Self>, applicant: Applicant) -> Option<Arc<Account>> {
        let ticket = Ticket::new(self.core.table.account(applicant.key, None), applicant.address);
        loop {
            let sources = self.sources();
            let findings = gather(self, &sources, &applicant, Occasion::Recheck, false).await;
            let Decision::Admit(pass) = conclude(&sources, &findings) else { return None };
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
                let findings = gather(self, &sources, &applicant, Occasion::Login, true).await;
                match conclude(&sources, &findings) {
                    Decision::Admit(pass) => Some(pass),
                    Decision::Refuse { why } => {
                        if findings.iter().any(|finding| finding.is_unlisted_by_tailnets()) {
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
