//! How endpoints begin and end.

use std::sync::Arc;

use relayd_common::Reason;
use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_sessions::{Account, AllocateError, Allocation, EndpointEnd};

use super::advertise::NO_ADDRESS;
use super::{Endpoint, EndpointSession};
use crate::context::Context;
use crate::{DiscoKey, Error, ErrorKind, Event, NodeKey};

/// Makes an endpoint for a pair, or returns the one that it has, which keeps its first owner.
pub(crate) fn allocate(
    context: &Context,
    keys: [DiscoKey; 2],
    owner: Option<Arc<Account>>,
) -> Result<Endpoint, Error> {
    if context.addresses.peer_relay.is_none() {
        return Err(Error::new(ErrorKind::Unavailable, "the peer relay is off; give peer-relay an address"));
    }
    let addresses = context.udp.advertised.read().clone();
    if addresses.is_empty() {
        return Err(Error::new(ErrorKind::Unavailable, NO_ADDRESS));
    }
    let server = context.udp.binder.key();
    let Allocation { endpoint, is_new } =
        context.table.endpoints.allocate(server, keys, owner, context.clock.now()).map_err(refusal)?;
    if is_new {
        let requester = endpoint.owner.as_ref().map(|owner| tracing::field::display(owner.key));
        tracing::info!(vni = endpoint.vni, requester, "endpoint allocated");
        context.announce(Event::EndpointAllocated { vni: endpoint.vni });
        context.udp.allocated.notify_one();
    }
    Ok(Endpoint {
        server_disco: server.disco_key(),
        client_disco: endpoint.keys,
        lamport_id: endpoint.lamport_id,
        addresses,
        vni: endpoint.vni,
        bind_lifetime: BIND_LIFETIME,
        steady_state_lifetime: STEADY_STATE_LIFETIME,
    })
}

fn refusal(error: AllocateError) -> Error {
    let kind = match error {
        AllocateError::UnusableKeys => ErrorKind::Invalid,
        AllocateError::Full(_) | AllocateError::OwnerFull => ErrorKind::Unavailable,
    };
    Error::new(kind, error.to_string())
}

pub(crate) fn end_endpoint(context: &Context, vni: u32, why: EndpointEnd) -> bool {
    context.table.endpoints.end(vni).inspect(|endpoint| report_end(context, endpoint, why)).is_some()
}

/// Ends the endpoints that a key owns or is known to be a side of, and says whether it had any.
pub(crate) fn end_endpoints_of(context: &Context, key: &NodeKey) -> bool {
    let ended = context.table.endpoints.end_owned_by(key);
    for endpoint in &ended {
        report_end(context, endpoint, EndpointEnd::Disconnected);
    }
    let joined = context.tailnets.endpoints_of(key).into_iter().chain(context.allocator.endpoints_of(key));
    joined.fold(!ended.is_empty(), |any, vni| end_endpoint(context, vni, EndpointEnd::Disconnected) | any)
}

/// Expires endpoints until the relay stops. With none, it sets no timer.
pub(crate) async fn maintain(context: Arc<Context>) {
    let endpoints = &context.table.endpoints;
    loop {
        let now = context.clock.now();
        while let Some((endpoint, why)) = endpoints.expire_one(now) {
            report_end(&context, &endpoint, why);
        }
        let wait = endpoints.next_check().map(|at| at.since(now));
        tokio::select! {
            () = tokio::time::sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            () = context.udp.allocated.notified() => {}
            () = context.stopping.cancelled() => return,
        }
    }
}

fn report_end(context: &Context, endpoint: &relayd_sessions::Endpoint, why: EndpointEnd) {
    let now = context.clock.now();
    context.history.note_end(EndpointSession::of(endpoint, now), why.label(), now);
    context.announce(Event::EndpointEnded { vni: endpoint.vni, reason: why.label() });
}
