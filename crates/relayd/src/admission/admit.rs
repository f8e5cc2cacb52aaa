//! Admits one login, in a way that no reload or revocation can slip past.

use std::sync::Arc;

use relayd_sessions::Ticket;

use super::decide::{conclude, gather};
use super::ledger::Occasion;
use super::{Applicant, Decision};
use crate::context::Context;
use crate::metering;

/// The ticket that the client's shard must redeem, or the words of the refusal. The caller bounds the time.
pub(crate) async fn admit(
    context: &Arc<Context>,
    applicant: Applicant,
    is_mesh_peer: bool,
) -> Result<Ticket, String> {
    let ticket = Ticket::new(context.table.account(applicant.key, None), applicant.address);
    loop {
        let pass = if is_mesh_peer || context.admission.guests.admits(&applicant.key) {
            None
        } else {
            let sources = context.admission.sources();
            let findings = gather(context, &sources, &applicant, Occasion::Login, true).await;
            match conclude(context, &sources, &findings) {
                Decision::Admit(pass) => Some(pass),
                Decision::Refuse { why } => return Err(why),
            }
        };
        if metering::follow_tenant(context, ticket.account(), || ticket.grant(pass)) {
            return Ok(ticket);
        }
    }
}
