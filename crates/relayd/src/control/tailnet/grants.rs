//! Gives endpoints to the nodes that a tailnet's grants allow, and takes them back.

use std::sync::Arc;
use std::time::SystemTime;

use relayd_common::{Bucket, Reason};
use relayd_sessions::{Account, EndpointEnd, Who};
use relayd_tailnet::Denial;

use super::node::Node;
use super::tailnets::{Handles, Ignored, STALE_NETMAP, advice};
use crate::control::allocator::{AllocationRequest, DENIALS_OPENED};
use crate::control::directory::Directory;
use crate::{Endpoint, NodeKey};

/// The most binds that a client is made to send by repeating addresses.
const BINDS: usize = 12;
const BLOCKED: &str = "The node or its peer is blocked or kicked.";

/// Ends the endpoints of nodes that have left, expired, or lost the grant under which they asked.
pub(super) fn revoke(handles: &Handles, node: &Node, now: SystemTime) {
    node.leases.lock().retain(|&vni, sides| {
        if !node.allows(sides, now) {
            handles.peer_relay.end_endpoint(vni, EndpointEnd::Revoked);
        }
        handles.core.table.endpoints.get(vni).is_some()
    });
}

pub(super) struct GrantHandler<'a> {
    handles: &'a Handles,
    node: &'a Node,
    denials_opened: Bucket,
}

impl<'a> GrantHandler<'a> {
    pub fn new(handles: &'a Handles, node: &'a Node) -> Self {
        Self { handles, node, denials_opened: Bucket::default() }
    }

    /// The disco packet that answers one which came over DERP, if any does.
    pub fn answer(&mut self, from: NodeKey, packet: &[u8]) -> Option<Vec<u8>> {
        let Self { handles, node, .. } = *self;
        let netmap = node.netmap.borrow().clone();
        let secret = node.control.disco_secret();
        let permission = netmap.may_allocate(&from, SystemTime::now());
        if let Err(denial) = permission
            && !self.denials_opened.take(DENIALS_OPENED, handles.core.clock.now())
        {
            handles.tailnets.denied.add(denial, 1);
            return None;
        }
        let Some(request) = AllocationRequest::open(&secret, packet) else {
            handles.tailnets.ignored.add(Ignored::NotARequest, 1);
            return None;
        };
        tracing::debug!(tailnet = %node.name, requester = %from, "endpoint requested");
        match permission {
            Err(denial) => return self.deny(from, denial),
            // A client that restarts has a new disco key, of which only the control server could tell. Without
            // that, it is enough that DERP has proved the node key.
            Ok(listed) if listed != request.sender && node.control.is_following() => {
                return self.ignore(from, Ignored::WrongDiscoKey, STALE_NETMAP);
            }
            Ok(_) if request.other_side().is_none() => {
                return self.ignore(from, Ignored::NotInPair, "A node may ask only for itself and a peer.");
            }
            Ok(_) => {}
        }

        let owner = self.payer(from);
        let other =
            request.other_side().and_then(|key| Some((key, self.payer(netmap.node_with_disco(&key)?))));
        let accounts: Vec<_> = other.into_iter().chain([(request.sender, owner.clone())]).collect();
        let is_blocked = || {
            let now = handles.core.clock.now();
            accounts
                .iter()
                .any(|(_, account)| handles.core.ledger.blocks.refusal(&account.who(), now).is_some())
        };
        if is_blocked() {
            return self.ignore(from, Ignored::Blocked, BLOCKED);
        }
        let endpoint = match handles.peer_relay.allocate(request.message.clients, Some(owner)) {
            Ok(endpoint) => endpoint,
            Err(error) => return self.ignore(from, Ignored::NoEndpoint, &error.to_string()),
        };
        if let Some(made) = handles.core.table.endpoints.get(endpoint.vni) {
            for (key, account) in &accounts {
                made.set_account(usize::from(*key == made.keys[1]), account.clone());
            }
        }
        // A kick that ran meanwhile has missed this endpoint.
        if is_blocked() {
            handles.peer_relay.end_endpoint(endpoint.vni, EndpointEnd::Disconnected);
            return self.ignore(from, Ignored::Blocked, BLOCKED);
        }
        let mut leases = node.leases.lock();
        let sides = leases.entry(endpoint.vni).or_default();
        sides.insert(from, true);
        for other in request.message.clients.iter().filter_map(|key| netmap.node_with_disco(key)) {
            sides.entry(other).or_default();
        }
        handles.core.table.endpoints.add_parties(endpoint.vni, &Vec::from_iter(sides.keys().copied()));
        // A client sends one bind to each address and never repeats it, so each is listed several times.
        let copies = (BINDS / endpoint.addresses.len().max(1)).clamp(1, 3);
        Some(request.answer(&Endpoint { addresses: endpoint.addresses.repeat(copies), ..endpoint }))
    }

    /// Any control server can list any key, so only the tailnet that a key belongs to may charge its account.
    fn payer(&self, key: NodeKey) -> Arc<Account> {
        let handles = self.handles;
        let name = &self.node.name;
        let tenant = handles.core.table.find(&key).and_then(|account| account.tenant());
        let account = if tenant.or_else(|| handles.tailnets.tenant_of(&key)).as_ref() == Some(name) {
            handles.core.table.account(key, Some(name.clone()))
        } else {
            Account::detached(key, name.clone(), &handles.core.table.journal)
        };
        account.set_machine(self.node.netmap.borrow().machine(&key));
        account
    }

    fn deny(&self, from: NodeKey, denial: Denial) -> Option<Vec<u8>> {
        self.handles.tailnets.denied.add(denial, 1);
        self.note(from, denial.label(), advice(denial))
    }

    fn ignore(&self, from: NodeKey, why: Ignored, fix: &str) -> Option<Vec<u8>> {
        self.handles.tailnets.ignored.add(why, 1);
        self.note(from, why.label(), fix)
    }

    fn note(&self, from: NodeKey, reason: &'static str, fix: &str) -> Option<Vec<u8>> {
        let machine = self.node.netmap.borrow().machine(&from);
        let who = Who { key: Some(from), tenant: Some(self.node.name.clone()), machine, ..Who::default() };
        self.handles.peer_relay.history.note_denial(who, reason, fix, self.handles.core.clock.now());
        None
    }
}
