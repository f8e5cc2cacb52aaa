//! The logic of the UDP peer relay and of STUN. No sockets, clocks or threads. Not a public API.

mod forwarder;
mod handshake;
mod secrets;
mod stun;

pub use forwarder::{Forwarder, Verdict};
pub use handshake::Binder;
pub use secrets::Claim;
pub use stun::{StunDrop, StunServer};

relayd_common::reasons! {
    /// Why the peer relay dropped a datagram.
    pub enum PeerDrop {
        /// Too short for a Geneve header, or a control datagram that holds no handshake.
        Malformed = "malformed",
        UnknownVni = "unknown_vni",
        /// Data from an address that has not bound.
        UnboundSource = "unbound_source",
        /// Data for a side that has not bound.
        PeerUnbound = "peer_unbound",
        /// A handshake that neither of the endpoint's keys sealed.
        Unauthenticated = "unauthenticated",
        /// A handshake with the wrong step, VNI, peer or generation.
        BadHandshake = "bad_handshake",
        /// An answer that is replayed, late, or from another address than its bind.
        BadAnswer = "bad_answer",
        /// Data beyond a byte rate.
        OverRate = "over_rate",
        /// Data after the monthly quota is used up.
        OverQuota = "over_quota",
    }
}
