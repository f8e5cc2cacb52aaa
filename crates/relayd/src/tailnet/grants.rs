//! Gives endpoints to the nodes that a tailnet's grants allow, and takes them back.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use relayd_common::limits::node::DENIALS_OPENED;
use relayd_common::{Bucket, Reason, reasons};
use relayd_sessions::{Account, EndpointEnd};
use relayd_tailnet::{DISABLED_ADVICE, Denial, GRANT_ADVICE, Netmap};

use super::{Node, Tailnets};
use crate::allocator::Petition;
use crate::context::Context;
use crate::{NodeKey, udp};

reasons! {
    /// Why a packet for the node got no answer, other than the policy.
    pub(super) enum Ignored {
        /// The node carries no WireGuard traffic and answers no pings.
        NotARequest = "not_a_request",
        WrongDiscoKey = "wrong_disco_key",
        NotInPair = "not_in_pair",
        NoEndpoint = "no_endpoint_available",
    }
}

/// The nodes on whose standing each endpoint rests, by VNI, and whether each asked for it.
#[derive(Default)]
pub(super) struct Leases(BTreeMap<u32, BTreeMap<NodeKey, bool>>);

impl Leases {
    pub fn sides_of(&self, vni: u32) -> Vec<NodeKey> {
        self.0.get(&vni).into_iter().flat_map(BTreeMap::keys).copied().collect()
    }

    pub fn involving(&self, key: &NodeKey) -> Vec<u32> {
        self.0.iter().filter(|(_, sides)| sides.contains_key(key)).map(|(&vni, _)| vni).collect()
    }
}

/// Ends the endpoints of nodes that have left, expired, or lost the grant under which they asked.
pub(super) fn revoke(context: &Context, node: &Node, netmap: &Netmap, now: SystemTime) {
    let in_good_standing = |(key, &asked): (&NodeKey, &bool)| {
        if asked { netmap.may_allocate(key, now).is_ok() } else { netmap.admits(key, now) }
    };
    node.leases.lock().0.retain(|&vni, sides| {
        if !sides.iter().all(in_good_standing) {
            udp::end_endpoint(context, vni, EndpointEnd::Revoked);
        }
        context.table.endpoints.get(vni).is_some()
    });
}

pub(super) struct Allocator<'a> {
    context: &'a Context,
    node: &'a Node,
    denials_opened: Bucket,
}

impl<'a> Allocator<'a> {
    pub fn new(context: &'a Context, node: &'a Node) -> Self {
        Self { context, node, denials_opened: Bucket::default() }
    }

    /// The disco packet that answers one which came over DERP, if any does.
    pub fn answer(&mut self, from: NodeKey, packet: &[u8]) -> Option<Vec<u8>> {
        let (context, node) = (self.context, self.node);
        let (netmap, secret) = (node.netmap.borrow().clone(), node.control.disco_secret());
        let standing = netmap.may_allocate(&from, SystemTime::now());
        if let Err(denial) = standing
            && !self.denials_opened.take(DENIALS_OPENED, context.clock.now())
        {
            context.tailnets.denied.add(denial, 1);
            return None;
        }
        let Some(petition) = Petition::open(&secret, packet) else {
            context.tailnets.ignored.add(Ignored::NotARequest, 1);
            return None;
        };
        tracing::debug!(tailnet = %node.name, requester = %from, "endpoint requested");
        match standing {
            Err(denial) => return self.deny(from, denial),
            // A client that restarts has a new disco key, of which only the control server could tell. Without
            // that, it is enough that DERP has proved the node key.
            Ok(listed) if listed != petition.sender && node.control.is_following() => {
                return self.turn_down(from, Ignored::WrongDiscoKey, STALE_NETMAP);
            }
            Ok(_) if petition.other_side().is_none() => {
                return self.turn_down(
                    from,
                    Ignored::NotInPair,
                    "A node may ask only for itself and a peer.",
                );
            }
            Ok(_) => {}
        }

        let owner = self.payer(from);
        let endpoint = match udp::allocate(context, petition.request.clients, Some(owner)) {
            Ok(endpoint) => endpoint,
            Err(error) => return self.turn_down(from, Ignored::NoEndpoint, &error.to_string()),
        };
        let mut leases = node.leases.lock();
        let sides = leases.0.entry(endpoint.vni).or_default();
        sides.insert(from, true);
        for other in petition.request.clients.iter().filter_map(|key| netmap.node_with_disco(key)) {
            sides.entry(other).or_default();
        }
        Some(petition.answer(&endpoint))
    }

    /// Any control server can list any key, so only the tailnet that a key belongs to may charge its account.
    fn payer(&self, key: NodeKey) -> Arc<Account> {
        let (context, name) = (self.context, &self.node.name);
        let tenant = context.table.find(&key).and_then(|account| account.tenant());
        if tenant.or_else(|| context.tailnets.tenant_of(&key)).as_ref() == Some(name) {
            context.table.account(key, Some(name.clone()))
        } else {
            Account::detached(key, name.clone())
        }
    }

    fn deny(&self, from: NodeKey, denial: Denial) -> Option<Vec<u8>> {
        self.context.tailnets.denied.add(denial, 1);
        let now = self.context.clock.now();
        self.context.history.note_denial(Some(&self.node.name), from, denial.label(), advice(denial), now);
        None
    }

    fn turn_down(&self, from: NodeKey, why: Ignored, fix: &str) -> Option<Vec<u8>> {
        self.context.tailnets.ignored.add(why, 1);
        self.context.history.note_denial(
            Some(&self.node.name),
            from,
            why.label(),
            fix,
            self.context.clock.now(),
        );
        None
    }
}

const STALE_NETMAP: &str =
    "The policy must let the relay see this node, and the relay must reach its control server.";

fn advice(denial: Denial) -> &'static str {
    match denial {
        Denial::NoGrant => GRANT_ADVICE,
        Denial::RelayDisabled => DISABLED_ADVICE,
        Denial::NodeExpired => "The node must log in again.",
        Denial::UnknownNode => STALE_NETMAP,
        Denial::UnsignedPeer => "A node that is only a front for the peer API cannot use a relay.",
    }
}

/// For nodes that ask at the server's own key.
impl Tailnets {
    /// The fix, if the tailnet that admits `key` does not let it allocate.
    pub fn missing_grant(&self, key: &NodeKey) -> Option<&'static str> {
        let Some(node) = self.admitting(key) else { return Some(STALE_NETMAP) };
        node.netmap.borrow().may_allocate(key, SystemTime::now()).err().map(advice)
    }

    /// Makes an endpoint end with the grant of the key that asked for it.
    pub fn lease(&self, key: NodeKey, vni: u32) {
        if let Some(node) = self.admitting(&key) {
            node.leases.lock().0.entry(vni).or_default().insert(key, true);
        }
    }
}
