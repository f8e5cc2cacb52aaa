//! Gives endpoints to the nodes that a tailnet's grants allow, and takes them back.

use std::collections::BTreeMap;
use std::time::SystemTime;

use relayd_common::limits::node::DENIALS_OPENED;
use relayd_common::{Bucket, Reason, reasons};
use relayd_sessions::EndpointEnd;
use relayd_tailnet::{Denial, GRANT_ADVICE, Netmap};
use relayd_wire::allocation::{Request, Response};
use relayd_wire::disco;

use super::Node;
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
        let opened = disco::split(packet).and_then(|(sender, sealed)| {
            let shared = secret.shared_with(sender.as_bytes());
            Some((sender, Request::parse(&shared.open(sealed)?)?, shared))
        });
        let Some((sender, request, shared)) = opened else {
            context.tailnets.ignored.add(Ignored::NotARequest, 1);
            return None;
        };
        tracing::debug!(tailnet = %node.name, requester = %from, "endpoint requested");
        match standing {
            Err(denial) => return self.deny(from, denial),
            Ok(listed) if listed != sender => {
                return self.turn_down(from, Ignored::WrongDiscoKey, STALE_NETMAP);
            }
            Ok(_) if !request.clients.contains(&sender) => {
                return self.turn_down(
                    from,
                    Ignored::NotInPair,
                    "A node may ask only for itself and a peer.",
                );
            }
            Ok(_) => {}
        }

        let owner = context.table.account(from, Some(node.name.clone()));
        let endpoint = match udp::allocate(context, request.clients, Some(owner)) {
            Ok(endpoint) => endpoint,
            Err(error) => return self.turn_down(from, Ignored::NoEndpoint, &error.to_string()),
        };
        let mut leases = node.leases.lock();
        let sides = leases.0.entry(endpoint.vni).or_default();
        sides.insert(from, true);
        for other in request.clients.iter().filter_map(|key| netmap.node_with_disco(key)) {
            sides.entry(other).or_default();
        }

        let mut answer = Vec::new();
        disco::seal(
            &secret.disco_key(),
            &shared,
            &endpoint.response(request.generation).to_bytes(),
            &mut answer,
        );
        Some(answer)
    }

    fn deny(&self, from: NodeKey, denial: Denial) -> Option<Vec<u8>> {
        let fix = match denial {
            Denial::NoGrant => GRANT_ADVICE,
            Denial::NodeExpired => "The node must log in again.",
            Denial::UnknownNode => STALE_NETMAP,
            Denial::UnsignedPeer => "A node that is only a front for the peer API cannot use a relay.",
        };
        self.context.tailnets.denied.add(denial, 1);
        self.context.history.note_denial(
            &self.node.name,
            from,
            denial.label(),
            fix,
            self.context.clock.now(),
        );
        None
    }

    fn turn_down(&self, from: NodeKey, why: Ignored, fix: &str) -> Option<Vec<u8>> {
        self.context.tailnets.ignored.add(why, 1);
        self.context.history.note_denial(&self.node.name, from, why.label(), fix, self.context.clock.now());
        None
    }
}

const STALE_NETMAP: &str =
    "The policy must let the relay see this node, and the relay must reach its control server.";

impl crate::Endpoint {
    fn response(self, generation: u32) -> Response {
        Response {
            generation,
            server: self.server_disco,
            clients: self.client_disco,
            lamport_id: self.lamport_id,
            vni: self.vni,
            bind_lifetime: self.bind_lifetime,
            steady_state_lifetime: self.steady_state_lifetime,
            addresses: self.addresses,
        }
    }
}
