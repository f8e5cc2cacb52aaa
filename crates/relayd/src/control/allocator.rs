//! Gives peer-relay endpoints to users of the client library, who ask over DERP at the server's own key. Invited hosts ask there too.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use relayd_common::limits::allocator::{REQUESTS, REQUESTS_PER_KEY};
use relayd_common::{Bucket, Rate, Reason, Tally, reasons};
use relayd_dial::FrameReader;
use relayd_sessions::{Account, AdmittedBy, ConnectionFlags, EndpointEnd, Who};
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::derp::{kind, put_frame, split_key};
use relayd_wire::disco::{self, DISCO_PACKET_BYTES};
use relayd_wire::key::{SecretKey, SharedKey};
use relayd_wire::members;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::admission::Admission;
use super::directory::Directory;
use crate::base::core::Core;
use crate::dataplane::derp::Derp;
use crate::dataplane::peer_relay::PeerRelay;
use crate::{DiscoKey, Endpoint, NodeKey, Stats};

/// Buckets that the keys of requests are hashed into.
const KEY_BUCKETS: usize = 4096;
/// The pause before the allocator attaches to DERP again.
const REATTACH: Duration = Duration::from_millis(250);
/// Boxes from nodes without a grant that are opened, only to report the denial.
pub(super) const DENIALS_OPENED: Rate = Rate::new(50, 200);
/// How long a write to the home region may take.
const HOME_WRITE: Duration = Duration::from_secs(10);

/// Answers requests that are sent to `server`, until the relay stops.
pub(crate) async fn serve(
    allocator: Arc<Allocator>,
    admission: Arc<Admission>,
    derp: Arc<Derp>,
    server: SecretKey,
) {
    if allocator.secret.is_none() && !admission.has_invitations() {
        return;
    }
    let mut handler = RequestHandler::new(&allocator);
    let flags = ConnectionFlags { internal: true, ..ConnectionFlags::default() };
    while !derp.core.stopping.is_cancelled() {
        let problem = match derp.attach(server.node_key(), None, flags).await {
            Ok(stream) => {
                let answer = |from, packet: &[u8]| match packet.starts_with(members::MAGIC) {
                    true => handler.answer_member(&admission, &server, from, packet),
                    false => handler.answer(from, packet),
                };
                let Err(problem) =
                    answer_packets(stream, Vec::new(), Vec::new(), Duration::MAX, answer).await;
                problem
            }
            Err(error) => error.to_string(),
        };
        if !derp.core.stopping.is_cancelled() {
            tracing::warn!("clients cannot ask for endpoints just now: {problem}");
        }
        tokio::time::sleep(REATTACH).await;
    }
}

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

pub(crate) struct Allocator {
    pub(super) core: Arc<Core>,
    pub(super) directory: Arc<dyn Directory>,
    pub(super) peer_relay: Arc<PeerRelay>,
    /// Requests are sealed to it. None unless both DERP and the peer relay are on.
    pub(super) secret: Option<SecretKey>,
    pub(super) for_anyone: AtomicBool,
    pub(super) refusals: Tally<Refusal>,
}

impl Allocator {
    pub fn new(
        serves_derp: bool,
        core: Arc<Core>,
        directory: Arc<dyn Directory>,
        peer_relay: Arc<PeerRelay>,
    ) -> Arc<Self> {
        let secret = (serves_derp && peer_relay.port.address.is_some()).then(SecretKey::generate);
        Arc::new(Self {
            core,
            directory,
            peer_relay,
            secret,
            for_anyone: AtomicBool::new(false),
            refusals: Tally::default(),
        })
    }

    pub fn set_for_anyone(&self, for_anyone: bool) {
        self.for_anyone.store(for_anyone, Relaxed);
    }

    /// What the server-info announces.
    pub fn key(&self) -> Option<DiscoKey> {
        self.secret.as_ref().map(SecretKey::disco_key)
    }

    pub fn add_stats(&self, stats: &mut Stats) {
        stats.add_drops("allocator", &self.refusals);
    }
}

// Decides on each request.

/// A refusal, with its fix if it belongs in the endpoint history.
type Denial = (Refusal, Option<String>);

fn denial(why: Refusal, fix: &str) -> Denial {
    (why, Some(fix.to_owned()))
}

pub(super) struct RequestHandler<'a> {
    allocator: &'a Allocator,
    /// Keys that may not allocate have a bucket of their own, so they cannot crowd out those that may.
    denials_opened: Bucket,
    requests: Bucket,
    requests_by_key: Vec<Bucket>,
    hasher: RandomState,
}

impl<'a> RequestHandler<'a> {
    pub fn new(allocator: &'a Allocator) -> Self {
        Self {
            allocator,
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

    fn answer_member(
        &mut self,
        admission: &Arc<Admission>,
        server: &SecretKey,
        from: NodeKey,
        packet: &[u8],
    ) -> Vec<(NodeKey, Vec<u8>)> {
        let own = self.hasher.hash_one(from) as usize % KEY_BUCKETS;
        let answers = match self.requests_by_key[own].take(REQUESTS_PER_KEY, self.allocator.core.clock.now())
        {
            true => admission.answer_member(server, from, packet).ok_or(Refusal::NotARequest),
            false => Err(Refusal::RateLimited),
        };
        answers.inspect_err(|&why| self.allocator.refusals.add(why, 1)).unwrap_or_default()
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
        let request = allocator.secret.as_ref().and_then(|secret| AllocationRequest::open(secret, packet));
        let request = request.ok_or((Refusal::NotARequest, None))?;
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

// Opens a request for an endpoint, and seals its answer.

pub(crate) struct AllocationRequest<'a> {
    /// The requester has proved that it holds this key.
    pub sender: DiscoKey,
    pub message: Request,
    /// Who the requester says is at the other side.
    pub peer: Option<NodeKey>,
    secret: &'a SecretKey,
    shared: SharedKey,
}

impl<'a> AllocationRequest<'a> {
    /// Costs a key agreement.
    pub fn open(secret: &'a SecretKey, packet: &[u8]) -> Option<Self> {
        let (sender, sealed) = disco::split(packet).filter(|_| packet.len() <= DISCO_PACKET_BYTES)?;
        let shared = secret.shared_with(sender.as_bytes());
        let message = shared.open(sealed)?;
        Some(Self {
            sender,
            message: Request::parse(&message)?,
            peer: Request::named_peer(&message),
            secret,
            shared,
        })
    }

    /// The other side's key. None unless the sender is one of the pair.
    pub fn other_side(&self) -> Option<DiscoKey> {
        let place = self.message.clients.iter().position(|key| *key == self.sender)?;
        Some(self.message.clients[1 - place])
    }

    pub fn answer(&self, endpoint: &Endpoint) -> Vec<u8> {
        self.seal(&self.shared, endpoint, self.message.generation)
    }

    /// The same for the side that did not ask.
    pub fn copy_for(&self, other_side: &DiscoKey, endpoint: &Endpoint) -> Vec<u8> {
        self.seal(&self.secret.shared_with(other_side.as_bytes()), endpoint, UNASKED)
    }

    fn seal(&self, shared: &SharedKey, endpoint: &Endpoint, generation: u32) -> Vec<u8> {
        let response = Response {
            generation,
            server: endpoint.server_disco,
            clients: endpoint.client_disco,
            lamport_id: endpoint.lamport_id,
            vni: endpoint.vni,
            bind_lifetime: endpoint.bind_lifetime,
            steady_state_lifetime: endpoint.steady_state_lifetime,
            addresses: endpoint.addresses.clone(),
        };
        let mut packet = Vec::new();
        disco::seal(&self.secret.disco_key(), shared, &response.to_bytes(), &mut packet);
        packet
    }
}

// The DERP connection on which requests for endpoints arrive.

/// Writes `reply`, and then sends the packets that `answer` makes of each one that arrives.
pub(crate) async fn answer_packets<Answers: IntoIterator<Item = (NodeKey, Vec<u8>)>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    early: Vec<u8>,
    mut reply: Vec<u8>,
    silence: Duration,
    mut answer: impl FnMut(NodeKey, &[u8]) -> Answers,
) -> Result<Infallible, String> {
    let mut frames = FrameReader::new(early);
    loop {
        let write = async { stream.write_all(&reply).await.and(stream.flush().await) };
        timeout(HOME_WRITE, write)
            .await
            .map_err(|_| "the server does not read")?
            .map_err(|error| error.to_string())?;
        reply.clear();
        let read = timeout(silence, frames.read(&mut stream)).await.map_err(|_| "the server fell silent")?;
        let frame = read.map_err(|error| error.to_string())?;
        if frame.kind == kind::PING {
            put_frame(&mut reply, kind::PONG, [frame.body]);
        } else if frame.kind == kind::RECV_PACKET
            && let Some((from, packet)) = split_key(frame.body)
        {
            for (to, packet) in answer(from, packet) {
                put_frame(&mut reply, kind::SEND_PACKET, [to.as_bytes(), &packet]);
            }
        }
    }
}
