//! Ends the traffic of machines that are blocked.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relayd_common::limits::admission::{KICK_TIME, KICKS};
use relayd_derp::Close;
use relayd_sessions::{Account, EndpointEnd, Selector};

use crate::api::invalid;
use crate::dataplane::UdpServices;
use crate::dataplane::derp::Derp;
use crate::dataplane::udp::UdpService;
use crate::{Error, ErrorKind};

/// Keeps out whom `who` names for a time, or lifts that with no time. Returns the names of those that it knows.
/// Waits for the disk.
pub(crate) fn kick(derp: &Derp, udp: &UdpServices, who: &str, time: Duration) -> Result<Vec<String>, Error> {
    let selector: Selector = who.parse().map_err(invalid)?;
    if time > KICK_TIME {
        return Err(invalid("a kick lasts at most a year; list the machine under block instead"));
    }
    let core = &derp.core;
    let Some(found) = core.ledger.kick(who, selector.clone(), time, &core.table, core.now()) else {
        let problem = format!("{KICKS} kicks are in force; lift one, or list machines under block");
        return Err(Error::new(ErrorKind::Unavailable, problem));
    };
    tracing::info!(who = %selector, seconds = time.as_secs(), "kicked");
    enforce(derp, udp);
    core.ledger.save(core.now());
    Ok(Vec::from_iter(found))
}

/// Call it now and then. It does nothing unless a name has changed or a kick has ended.
pub(crate) fn follow(derp: &Derp, udp: &UdpServices) {
    let core = &derp.core;
    if core.ledger.blocks.expire(core.clock.now()) | core.table.journal.take_renames() {
        enforce(derp, udp);
    }
}

/// Call it when the blocks change.
///
/// A login or an allocation checks the blocks once it shows in the table, so none falls between.
pub(crate) fn enforce(derp: &Derp, udp: &UdpServices) {
    let core = &derp.core;
    let now = core.clock.now();
    if let Some(hub) = &udp.hub {
        hub.apply_blocks();
    }
    core.table.has_blocks.store(!core.ledger.blocks.is_empty(), Relaxed);
    if core.ledger.blocks.is_empty() {
        return;
    }
    let is_blocked = |account: &Arc<Account>| core.ledger.blocks.refusal(&account.who(), now).is_some();
    // The relay's own nodes and its mesh peers may carry a tag too.
    let is_exempt = |account: &Arc<Account>| {
        account.connections().iter().any(|connection| connection.is_mesh() || connection.flags.own)
    };
    for account in core.table.accounts().iter().filter(|account| is_blocked(account) && !is_exempt(account)) {
        for connection in account.expel(Close::Blocked).iter() {
            derp.close(connection, Close::Blocked);
        }
        udp.peer_relay.disconnect(&account.key);
    }
    for endpoint in core.table.endpoints.all() {
        if (0..2).any(|side| is_blocked(endpoint.payer(side))) {
            udp.peer_relay.end_endpoint(endpoint.vni, EndpointEnd::Disconnected);
        }
    }
}
