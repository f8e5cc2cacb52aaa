use relayd_common::UdpPath;

/// What to do with a run of datagrams.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Send them on unchanged.
    Forward(UdpPath),
    /// Send this back.
    Reply(Vec<u8>),
    /// Nothing: a side has bound the address that the datagram came from.
    Bound {
        vni: u32,
        side: usize,
    },
    Drop(PeerDrop),
}

relayd_common::reasons! {
    /// Why the peer relay dropped a datagram.
    pub enum PeerDrop {
        /// Too short for a Geneve header, or a control datagram that holds no handshake.
        Malformed = "malformed",
        /// The byte that ended a train which arrived in pieces. It is no fault.
        TrainTail = "train_tail",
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
