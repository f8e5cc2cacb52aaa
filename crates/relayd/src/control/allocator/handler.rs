//! Decides on each request.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::allocator::{KEY_BUCKETS, REQUESTS, REQUESTS_PER_KEY};
use relayd_common::limits::node::DENIALS_OPENED;
use relayd_common::{Bucket, Reason};
use relayd_sessions::{Account, AdmittedBy, EndpointEnd, Who};
use relayd_wire::key::SecretKey;

use super::request::AllocationRequest;
use super::service::{Allocator, Refusal};
use crate::NodeKey;

/// A refusal, with its fix if it belongs in the endpoint history.
type Denial = (Refusal, Option<String>);

fn denial(why: Refusal, fix: &str) -> Denial {
    (why, Some(fix.to_owned()))
}

pub(super) struct RequestHandler<'a> {
    allocator: &'a Allocator,
    secret: &'a SecretKey,
    /// Keys that may not allocate have a bucket of their own, so they cannot crowd out those that may.
    denials_opened: Bucket,
    requests: Bucket,
    requests_by_key: Vec<Bucket>,
    hasher: RandomState,
}

impl<'a> RequestHandler<'a> {
    pub fn new(allocator: &'a Allocator, secret: &'a SecretKey) -> Self {
        Self {
            allocator,
            secret,
            denials_opened: Bucket::default(),
            requests: Bucket::default(),
            requests_by_key: vec![Bucket::default(); KEY_BUCKETS],
            hasher: RandomState::new(),
        }
    }

    /// The packets that answer one which came over DERP, and whom they are for.
    pub fn answer(&mut self, from: NodeKey, packet: &[u8]) -> Vec<(NodeKey, Vec<u8>)> {
        let allocator = self.allocator;
        let account = allocator.core.table.account(from, None);
        self.decide(&account, packet).unwrap_or_else(|(why, fix)| {
            allocator.refusals.add(why, 1);
            if let Some(fix) = fix {
                allocator.peer_relay.history.note_denial(
                    Who::clone(&account.who()),
                    why.label(),
                    &fix,
                    allocator.core.clock.now(),
                );
            }
            Vec::new()
        })
    }

    fn decide(&mut self, account: &Arc<Account>, packet: &[u8]) -> Result<Vec<(NodeKey, Vec<u8>)>, Denial> {
        let allocator = self.allocator;
        let from = account.key;
        let now = allocator.core.clock.now();
        let permission = self.permission(account);
        let own = self.hasher.hash_one(from) as usize % KEY_BUCKETS;
        match permission {
            Err((why, _)) if !self.denials_opened.take(DENIALS_OPENED, now) => return Err((why, None)),
            Ok(_)
                if !(self.requests_by_key[own].take(REQUESTS_PER_KEY, now)
                    && self.requests.take(REQUESTS, now)) =>
            {
                return Err((Refusal::RateLimited, None));
            }
            _ => {}
        }
        let request = AllocationRequest::open(self.secret, packet).ok_or((Refusal::NotARequest, None))?;
        // The request proves whose a side is, also from a key that may make no endpoint itself.
        let existing = allocator.core.table.endpoints.of_pair(request.message.clients);
        if let Some(made) = existing.filter(|_| request.other_side().is_some() && account.pass().is_some()) {
            made.set_account(usize::from(request.sender == made.keys[1]), account.clone());
            if permission.is_err() {
                return Ok(Vec::new());
            }
        }
        let admitted_by = permission.map_err(|(why, fix)| denial(why, fix))?;
        let other_side = (request.other_side())
            .ok_or_else(|| denial(Refusal::NotInPair, "A client may ask only for itself and a peer."))?;
        // This is what keeps a revoked peer off a new endpoint. It is also common, so it is no news.
        let connected = |key| allocator.core.table.find(&key).filter(|peer| peer.is_present());
        let peer =
            request.peer.map(|key| connected(key).ok_or((Refusal::PeerNotConnected, None))).transpose()?;

        let endpoint = allocator
            .peer_relay
            .allocate(request.message.clients, Some(account.clone()))
            .map_err(|error| denial(Refusal::NoEndpoint, &error.to_string()))?;
        allocator.core.table.endpoints.name_parties_once(endpoint.vni, [from, request.peer.unwrap_or(from)]);
        if let Some(made) = allocator.core.table.endpoints.get(endpoint.vni) {
            // Until the other side asks too, nothing proves whose that is, and the owner pays for it.
            made.set_account(usize::from(request.sender == made.keys[1]), account.clone());
            let parties = allocator.core.table.endpoints.parties(endpoint.vni);
            made.keep_alive(parties.iter().filter_map(|key| allocator.core.table.find(key)).collect());
        }
        if admitted_by == AdmittedBy::Netmap {
            allocator.directory.lease(from, endpoint.vni);
        }
        // A removal first takes the key's permission and then ends its endpoints. One that ran since the checks above
        // has missed this endpoint, and shows now.
        let peer_has_left = peer.as_ref().is_some_and(|peer| !peer.is_present());
        let lapse = match self.permission(account) {
            Err((why, fix)) => Some(denial(why, fix)),
            Ok(_) => peer_has_left.then_some((Refusal::PeerNotConnected, None)),
        };
        if let Some(lapse) = lapse {
            allocator.peer_relay.end_endpoint(endpoint.vni, EndpointEnd::Revoked);
            return Err(lapse);
        }
        // A client that has not chosen its peer takes an endpoint only from its own server.
        let neighbour = peer.filter(|peer| !peer.connections().is_empty());
        let copy = neighbour.map(|peer| (peer.key, request.copy_for(&other_side, &endpoint)));
        Ok(copy.into_iter().chain([(from, request.answer(&endpoint))]).collect())
    }

    fn permission(&self, account: &Account) -> Result<AdmittedBy, (Refusal, &'static str)> {
        match account.pass().map(|pass| pass.admitted_by) {
            Some(AdmittedBy::Vouched) => Ok(AdmittedBy::Vouched),
            Some(AdmittedBy::Open) if self.allocator.for_anyone.load(Relaxed) => Ok(AdmittedBy::Open),
            Some(AdmittedBy::Netmap) => match self.allocator.directory.missing_grant(&account.key) {
                None => Ok(AdmittedBy::Netmap),
                Some(fix) => Err((Refusal::NoGrant, fix)),
            },
            Some(AdmittedBy::FailOpen) => {
                Err((Refusal::FailOpen, "The verify URL must be reachable, and allow this key."))
            }
            Some(AdmittedBy::Open) | None => Err((
                Refusal::NotVouched,
                "List the key with allow-keys-file or another source of admission, or set allocate-for-anyone.",
            )),
        }
    }
}
