//! This client's own keys and logins, and the packets that it has yet to send.

use std::net::SocketAddr;

use relayd_common::Moment;
use relayd_common::limits::client::RELAYS;
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey, SharedKey};

/// What payloads may go by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Derp,
    /// UDP wherever it works.
    Udp,
    /// The same, unless DERP is faster.
    Steered,
}

/// Some of the client's relays, by their places.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Relays([bool; RELAYS]);

impl Relays {
    pub fn one(relay: usize) -> Self {
        Self(std::array::from_fn(|place| place == relay))
    }

    pub fn has(self, relay: usize) -> bool {
        self.0.get(relay) == Some(&true)
    }
}

/// A control packet that is to be sent.
#[derive(Debug)]
pub(crate) enum Output {
    Derp(Relays, NodeKey, Vec<u8>),
    Udp(SocketAddr, Vec<u8>),
}

/// What every peer's logic needs of this client.
pub(super) struct Local {
    pub node: SecretKey,
    pub disco: SecretKey,
    pub transport: Transport,
    /// For each relay, while logged in there.
    pub logins: Vec<Option<Login>>,
    /// Until when any peer is busy.
    pub busy_until: Moment,
    pub output: Vec<Output>,
}

pub(super) struct Login {
    pub server: NodeKey,
    /// If the server gives endpoints.
    pub allocator: Option<(DiscoKey, SharedKey)>,
}

impl Local {
    pub fn login(&self, relay: usize) -> Option<&Login> {
        self.logins.get(relay)?.as_ref()
    }

    pub fn is_connected(&self) -> bool {
        self.logins.iter().any(Option::is_some)
    }

    /// Those that are connected. If none is, a datagram waits at all of them.
    pub fn every_relay(&self) -> Relays {
        Relays(std::array::from_fn(|relay| self.login(relay).is_some() || !self.is_connected()))
    }

    /// With DERP alone and one relay there is nothing to choose, and so no peer to know.
    pub fn has_choice(&self) -> bool {
        self.transport != Transport::Derp || self.logins.len() > 1
    }
}
