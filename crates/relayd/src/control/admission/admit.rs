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
            if ticket.grant(Some(pass)) {
                return Some(ticket.account().clone());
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
                    Decision::Refuse { why } => return Err(why),
                }
            };
            if self.derp.follow_tenant(ticket.account(), || ticket.grant(pass)) {
                return Ok(ticket);
            }
        }
    }
}
