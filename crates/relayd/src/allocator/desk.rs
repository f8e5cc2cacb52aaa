//! Decides on each request.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::allocator::{KEY_BUCKETS, REQUESTS, REQUESTS_PER_KEY};
use relayd_common::limits::node::DENIALS_OPENED;
use relayd_common::{Bucket, Reason, reasons};
use relayd_sessions::{Account, EndpointEnd, Grounds};
use relayd_wire::key::SecretKey;

use super::Petition;
use crate::context::Context;
use crate::{NodeKey, udp};

reasons! {
    /// Why a packet for the server's key got no answer.
    pub(super) enum Refusal {
        NotVouched = "not_vouched",
        FailOpen = "fail_open",
        NoGrant = "no_grant",
        NotInPair = "not_in_pair",
        PeerNotConnected = "peer_not_connected",
        NoEndpoint = "no_endpoint_available",
        RateLimited = "rate_limited",
        NotARequest = "not_a_request",
    }
}

/// A refusal, with its fix if it belongs in the endpoint history.
type Denial = (Refusal, Option<String>);

fn denial(why: Refusal, fix: &str) -> Denial {
    (why, Some(fix.to_owned()))
}

pub(super) struct Desk<'a> {
    context: &'a Context,
    secret: &'a SecretKey,
    /// Keys that may not allocate have a bucket of their own, so they cannot crowd out those that may.
    denials_opened: Bucket,
    requests: Bucket,
    requests_by_key: Vec<Bucket>,
    hasher: RandomState,
}

impl<'a> Desk<'a> {
    pub fn new(context: &'a Context, secret: &'a SecretKey) -> Self {
        let (denials_opened, requests, hasher) = Default::default();
        let requests_by_key = vec![Bucket::default(); KEY_BUCKETS];
        Self { context, secret, denials_opened, requests, requests_by_key, hasher }
    }

    /// The packets that answer one which came over DERP, and whom they are for.
    pub fn answer(&mut self, from: NodeKey, packet: &[u8]) -> Vec<(NodeKey, Vec<u8>)> {
        let context = self.context;
        let account = context.table.account(from, None);
        self.decide(&account, packet).unwrap_or_else(|(why, fix)| {
            context.allocator.refusals.add(why, 1);
            if let Some(fix) = fix {
                let tenant = account.tenant();
                context.history.note_denial(tenant.as_deref(), from, why.label(), &fix, context.clock.now());
            }
            Vec::new()
        })
    }

    fn decide(&mut self, account: &Arc<Account>, packet: &[u8]) -> Result<Vec<(NodeKey, Vec<u8>)>, Denial> {
        let (context, from, now) = (self.context, account.key, self.context.clock.now());
        let standing = self.standing(account);
        let own = self.hasher.hash_one(from) as usize % KEY_BUCKETS;
        match standing {
            Err((why, _)) if !self.denials_opened.take(DENIALS_OPENED, now) => return Err((why, None)),
            Ok(_)
                if !(self.requests_by_key[own].take(REQUESTS_PER_KEY, now)
                    && self.requests.take(REQUESTS, now)) =>
            {
                return Err((Refusal::RateLimited, None));
            }
            _ => {}
        }
        let petition = Petition::open(self.secret, packet).ok_or((Refusal::NotARequest, None))?;
        let grounds = standing.map_err(|(why, fix)| denial(why, fix))?;
        let other_side = (petition.other_side())
            .ok_or_else(|| denial(Refusal::NotInPair, "A client may ask only for itself and a peer."))?;
        // This is what keeps a revoked peer off a new endpoint. It is also common, so it is no news.
        let connected = |key| context.table.find(&key).filter(|peer| peer.is_present());
        let peer =
            petition.peer.map(|key| connected(key).ok_or((Refusal::PeerNotConnected, None))).transpose()?;

        let endpoint = udp::allocate(context, petition.request.clients, Some(account.clone()))
            .map_err(|error| denial(Refusal::NoEndpoint, &error.to_string()))?;
        context.allocator.note_sides(
            endpoint.vni,
            [from, petition.peer.unwrap_or(from)],
            &context.table.endpoints,
        );
        if grounds == Grounds::Netmap {
            context.tailnets.lease(from, endpoint.vni);
        }
        // A removal first takes the key's standing and then ends its endpoints. One that ran since the checks above
        // has missed this endpoint, and shows now.
        let peer_has_left = peer.as_ref().is_some_and(|peer| !peer.is_present());
        let lapse = match self.standing(account) {
            Err((why, fix)) => Some(denial(why, fix)),
            Ok(_) => peer_has_left.then_some((Refusal::PeerNotConnected, None)),
        };
        if let Some(lapse) = lapse {
            udp::end_endpoint(context, endpoint.vni, EndpointEnd::Revoked);
            return Err(lapse);
        }
        // A client that has not chosen its peer takes an endpoint only from its own server.
        let neighbour = peer.filter(|peer| !peer.connections().is_empty());
        let copy = neighbour.map(|peer| (peer.key, petition.copy_for(&other_side, &endpoint)));
        Ok(copy.into_iter().chain([(from, petition.answer(&endpoint))]).collect())
    }

    fn standing(&self, account: &Account) -> Result<Grounds, (Refusal, &'static str)> {
        match account.pass().map(|pass| pass.grounds) {
            Some(Grounds::Vouched) => Ok(Grounds::Vouched),
            Some(Grounds::Open) if self.context.allocator.for_anyone.load(Relaxed) => Ok(Grounds::Open),
            Some(Grounds::Netmap) => match self.context.tailnets.missing_grant(&account.key) {
                None => Ok(Grounds::Netmap),
                Some(fix) => Err((Refusal::NoGrant, fix)),
            },
            Some(Grounds::FailOpen) => {
                Err((Refusal::FailOpen, "The verify URL must be reachable, and allow this key."))
            }
            Some(Grounds::Open) | None => Err((
                Refusal::NotVouched,
                "List the key with allow-keys-file or another source of admission, or set allocate-for-anyone.",
            )),
        }
    }
}
