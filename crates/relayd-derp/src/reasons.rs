use relayd_common::{Counter, Tally, Volume, reasons};

reasons! {
    /// Why a DERP packet was not delivered.
    pub enum Discard {
        /// No client with that key is connected.
        UnknownDestination = "unknown_destination",
        /// The receiver left before the packet was written.
        ReceiverGone = "receiver_gone",
        /// The receiver's queue was full, and this sender had the most in it.
        QueueFull = "queue_full",
        /// The queues together had spent their memory, and this one was among the longest.
        MemoryBudget = "memory_budget",
        /// It waited too long to be of use.
        Stale = "stale",
        /// A control frame, such as a pong, for a client that does not read.
        ControlLaneFull = "control_lane_full",
        /// The monthly quota is used up.
        OverQuota = "over_quota",
        /// Its sender is kept out here, and came by another server.
        Blocked = "blocked",
    }
}

reasons! {
    /// Why a connection to the DERP listener ended.
    pub enum Close {
        ClientClosed = "client_closed",
        ReadFailed = "read_failed",
        WriteFailed = "write_failed",
        WriteStalled = "write_stalled",
        TlsFailed = "tls_failed",
        TlsRekeyUnsupported = "tls_rekey_unsupported",
        PlainHttpToTlsPort = "plain_http_to_tls_port",
        TlsToPlainPort = "tls_to_plain_port",
        UnexpectedProxyHeader = "unexpected_proxy_header",
        BadProxyHeader = "bad_proxy_header",
        MissingUpgrade = "missing_upgrade",
        BadWebSocket = "bad_websocket",
        BadRequest = "bad_request",
        PageServed = "page_served",
        AcmeChallenge = "acme_challenge",
        ClosedBeforeLogin = "closed_before_login",
        LoginTimeout = "login_timeout",
        CrowdedOut = "crowded_out",
        BadLogin = "bad_login",
        Refused = "refused",
        MalformedFrame = "malformed_frame",
        OversizedFrame = "oversized_frame",
        NotMeshPeer = "not_mesh_peer",
        TooManyDuplicates = "too_many_duplicates",
        Disconnected = "disconnected",
        Revoked = "revoked",
        Blocked = "blocked",
        ClosedByMeshPeer = "closed_by_mesh_peer",
        OverConnectionRate = "over_connection_rate",
        OutOfResources = "out_of_resources",
        MemoryBudget = "memory_budget",
        OpenFileLimit = "open_file_limit",
        Drained = "drained",
        Shutdown = "shutdown",
    }
}

/// Dropped packets by reason, and those of them that were disco.
#[derive(Debug, Default)]
pub struct Discards {
    pub all: Tally<Discard>,
    pub disco: Tally<Discard>,
}

impl Discards {
    pub fn add(&self, reason: Discard, packets: u64) {
        self.all.add(reason, packets);
    }

    pub fn add_of_kind(&self, reason: Discard, packets: u64, is_disco: bool) {
        self.all.add(reason, packets);
        self.disco.add(reason, if is_disco { packets } else { 0 });
    }

    pub fn get(&self, reason: Discard) -> u64 {
        self.all.get(reason)
    }
}

/// One shard's counts.
#[derive(Debug, Default)]
pub struct Counters {
    pub received: Volume,
    pub sent: Volume,
    /// The same over connections with the mesh key, which the two above leave out.
    pub received_in_mesh: Volume,
    pub sent_in_mesh: Volume,
    pub pings: Counter,
    /// "Not here" answers.
    pub not_here: Counter,
    pub discards: Discards,
    /// Packets from, and for, other servers of the region.
    pub forwarded_in: Counter,
    pub forwarded_out: Counter,
    pub moves: Counter,
    pub batch_pauses: Counter,
    pub homes_gained: Counter,
    pub homes_lost: Counter,
}
