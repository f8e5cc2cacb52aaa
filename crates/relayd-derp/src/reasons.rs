use relayd_common::{Counter, Tally, Volume, reasons};
use relayd_wire::disco::looks_like_disco;

use crate::parcel::PacketCount;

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
        BadServerName = "bad_server_name",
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

/// What was dropped, by reason.
#[derive(Debug, Default)]
pub struct Discards {
    pub all: Tally<Discard>,
    pub bytes: Tally<Discard>,
    /// The part of those two that was disco.
    pub disco: [Tally<Discard>; 2],
}

impl Discards {
    pub fn add(&self, reason: Discard, load: PacketCount, is_disco: bool) {
        self.all.add(reason, load.packets.into());
        self.bytes.add(reason, load.bytes.into());
        if is_disco {
            self.disco[0].add(reason, load.packets.into());
            self.disco[1].add(reason, load.bytes.into());
        }
    }

    pub fn add_packet(&self, reason: Discard, payload: &[u8]) {
        self.add(reason, PacketCount::packet(payload), looks_like_disco(payload));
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
    /// Of those two, the ones by clients that had been here for a while.
    pub home_moves: [Counter; 2],
    /// Of `received`.
    pub received_disco: Counter,
    pub unknown_frames: Counter,
}
