relayd_common::reasons! {
    /// Why the hub dropped a datagram.
    pub enum HubDrop {
        Malformed = "malformed",
        /// The byte that ended a train which arrived in pieces. It is no fault.
        TrainTail = "train_tail",
        /// A handshake that is for no member, or for one of another group.
        BadMac = "bad_mac",
        /// No handshake linked this index to this address.
        UnknownIndex = "unknown_index",
        /// The member has not been heard from, and nobody else in its group is calling.
        MemberAbsent = "member_absent",
        HandshakeRate = "handshake_rate",
        Full = "hub_full",
    }
}
