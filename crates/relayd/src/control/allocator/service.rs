use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use relayd_common::{Tally, reasons};
use relayd_wire::key::SecretKey;

use crate::base::core::Core;
use crate::control::directory::Directory;
use crate::dataplane::peer_relay::PeerRelay;
use crate::{DiscoKey, Stats};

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
