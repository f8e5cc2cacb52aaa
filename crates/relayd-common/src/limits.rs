//! The limits that an operator can meet. `cargo xtask limits` writes them into `docs/limits.md`.
//!
//! Every other bound stands beside its use.

/// The admin listener and the state directory.
pub mod admin {
    use std::time::Duration;

    /// Admin connections at once, unless the budget allows fewer. One more closes the oldest, so that idle ones cannot lock a probe out.
    pub const CONNECTIONS: usize = 64;
    /// A request's body.
    pub const BODY_BYTES: usize = 4 << 10;
    /// The wait for a request's head, on a new or an idle connection, and then again for its body.
    pub const REQUEST_TIME: Duration = Duration::from_secs(10);
    /// A key, a certificate chain or another file of the state directory.
    pub const STORED_FILE_BYTES: usize = 1 << 20;
    /// A stored netmap.
    pub const STORED_NETMAP_BYTES: usize = 64 << 20;
}

/// Who may use DERP.
pub mod admission {
    use std::time::Duration;

    /// Keys files, verify URLs and tailscaled sockets together.
    pub const SOURCES: usize = 256;
    /// A file of keys: room for 200,000, and little enough to refuse a wrong path in a small container.
    pub const KEYS_FILE_BYTES: usize = 16 << 20;
    /// Members of tunnels and open invitations together. They share one /24.
    pub const MEMBERS: usize = 254;
    /// The longest that an invitation lasts.
    pub const INVITATION_TIME: Duration = Duration::from_secs(30 * 24 * 3600);
    /// The name of a tenant.
    pub const TENANT_BYTES: usize = 64;
    /// One question to a verifier, from the dial to the end of the reply. derper allows the same.
    pub const CHECK: Duration = Duration::from_secs(5);
    /// Questions that one verifier works on at once, and so also the connections to it.
    pub const RUNNING_CHECKS: usize = 32;
    /// Questions that wait for their turn at one verifier.
    pub const QUEUED_CHECKS: usize = 4096;
    /// How long a yes is reused.
    pub const ALLOWED_FOR: Duration = Duration::from_secs(30);
    /// How long a no is reused. It is short, because a new node can outrun the news of itself.
    pub const DENIED_FOR: Duration = Duration::from_secs(3);
    /// How long a yes still admits while its verifier is down.
    pub const REMEMBERED_FOR: Duration = Duration::from_secs(24 * 60 * 60);
    /// Allowed keys that are kept for each verifier. The oldest makes room.
    pub const ALLOWED_KEYS: usize = 131_072;
    /// The time over which one round of rechecks is spread.
    pub const RECHECK_ROUND: Duration = Duration::from_secs(5 * 60);
    /// A machine's name, its user, and each of its tags. Longer ones are cut.
    pub const MACHINE_NAME_BYTES: usize = 128;
    /// Tags that are kept of one machine.
    pub const MACHINE_TAGS: usize = 32;
    /// Kicks in force at once.
    pub const KICKS: usize = 256;
    /// The longest kick.
    pub const KICK_TIME: Duration = Duration::from_secs(366 * 24 * 60 * 60);
}

/// Requests for peer-relay endpoints from the client library.
pub mod allocator {
    use crate::Rate;

    /// Requests from all keys that may allocate. One costs up to four key agreements.
    pub const REQUESTS: Rate = Rate::new(1000, 2000);
    /// Requests from one such key.
    pub const REQUESTS_PER_KEY: Rate = Rate::new(100, 200);
}

/// Certificate reloading, ACME and the plain-HTTP listener.
pub mod certificate {
    /// Plain-HTTP connections at once, unless the budget allows fewer. One more closes the oldest, so that idle ones cannot block a challenge.
    pub const HTTP_CONNECTIONS: usize = 256;
}

/// The client library.
pub mod client {
    /// Datagrams that wait for the DERP connection. While it is up senders then wait, and else the oldest goes.
    pub const SEND_QUEUE: usize = 256;
    /// Relays of one client.
    pub const RELAYS: usize = 8;
    /// Peers for which UDP is tried. Further ones use DERP.
    pub const PEERS: usize = 1024;
    /// The largest payload for which a path is probed: it fills an IPv4 packet of 1,500 bytes.
    pub const LARGEST_UDP_PAYLOAD: usize = 1464;
}

/// DERP connections.
pub mod derp {
    use std::time::Duration;

    /// From accepting a connection to the end of its login: TLS, HTTP and admission included.
    pub const LOGIN: Duration = Duration::from_secs(10);
    /// Connections that have not logged in, unless the budget allows fewer.
    pub const PENDING_CONNECTIONS: usize = 8192;
    /// The head of an HTTP request.
    pub const REQUEST_HEAD_BYTES: usize = 16 << 10;
    /// Connections with one key. A further one closes the oldest.
    pub const CONNECTIONS_PER_KEY: usize = 64;
    /// Between keep-alives. Each connection starts at its own offset.
    pub const KEEP_ALIVE: Duration = Duration::from_secs(60);
    /// How long a mesh peer, or by default a client, may accept no bytes at all before it is closed.
    pub const WRITE_STALL: Duration = Duration::from_secs(60);
    /// Packets queued for one receiver.
    pub const QUEUE_BYTES: usize = 4 << 20;
    /// Packets that are queued, half read or half written, unless the budget allows less.
    pub const QUEUE_BUDGET_BYTES: usize = 512 << 20;
    /// How long a packet may wait in a queue.
    pub const QUEUE_AGE: Duration = Duration::from_millis(500);
}

/// Connections that relayd makes to a DERP or HTTP server.
pub mod dial {
    use std::time::Duration;

    /// Each step of a dial: name lookup and TCP, TLS, the upgrade, the login.
    pub const STEP: Duration = Duration::from_secs(10);
}

/// Forwarding in the kernel.
pub mod kernel {
    /// Flows in the kernel, if the memory budget has room for them. Any more stay with the shards.
    pub const KERNEL_FLOWS: usize = 16_384;
}

/// The load generator.
pub mod load {
    use std::time::Duration;

    /// How long one run may send.
    pub const MAX_DURATION: Duration = Duration::from_secs(600);
}

/// The memory budget. What is left after the base is divided into parts, which the tuning page adds up.
pub mod memory {
    /// Memory for each shard that is started unasked.
    pub const MEMORY_PER_SHARD_BYTES: usize = 32 << 20;
    /// The least that `memory-limit` may be.
    pub const LEAST_MEMORY_BYTES: usize = 32 << 20;
    /// Descriptors that no client may take, or a quarter of the limit if that is less. They serve the admin and
    /// plain-HTTP listeners, files, verifiers, control servers and mesh links.
    pub const DESCRIPTOR_RESERVE: usize = 1280;
}

/// Relays that share a database.
pub mod fleet {
    use std::time::Duration;

    /// Those whose sums count, the latest heard first.
    pub const RELAYS: usize = 1024;
    /// Between two exchanges of sums, kicks and blocks.
    pub const EXCHANGE: Duration = Duration::from_secs(1);
    /// Between two writes of the usage by machine.
    pub const PUSH_USAGE: Duration = Duration::from_secs(30);
    /// Between two reports of how a relay is doing, and who is connected to it.
    pub const REPORT: Duration = Duration::from_secs(3);
    /// Rows in one statement.
    pub const PAGE: usize = 2000;
    /// After this long without a word a relay is listed as silent.
    pub const SILENCE: Duration = Duration::from_secs(15);
    /// How long the blocks in a relay's options hold on the others after its last word.
    pub const BLOCKS_OUTLAST: Duration = Duration::from_secs(5 * 60);
}

/// The other DERP servers of a region.
pub mod mesh {
    use std::time::Duration;

    /// Peers in the configuration.
    pub const PEERS: usize = 64;
    /// Mesh keys that are accepted at once.
    pub const KEYS: usize = 4;
    /// Addresses of one peer's name that get a link.
    pub const ADDRESSES_PER_PEER: usize = 64;
    /// How long a link may go unacknowledged before its routes are withdrawn.
    pub const SILENCE: Duration = Duration::from_secs(10);
    /// Keys that one peer may announce. Further ones are not routed to.
    pub const REMOTE_KEYS: usize = 1 << 20;
}

/// Byte rates and the monthly quota.
pub mod metering {
    use std::time::Duration;

    /// Bytes of disco a second that one key may send when nothing else passes.
    pub const TRICKLE_RATE: usize = 2048;
    /// Tenants that are metered apart, besides those with limits of their own. Any more count as one.
    pub const METERED_TENANTS: usize = 1024;
    /// How often changed usage is stored, which is what a crash may lose.
    pub const SAVE_USAGE: Duration = Duration::from_secs(5);
    /// Rules that go by machine, user or tag: limits, and blocks.
    pub const MACHINE_RULES: usize = 1024;
    /// Rows of usage in a month. Further machines are counted as `(others)`, which every quota still sees.
    pub const USAGE_ROWS: usize = 1_000_000;
    /// Rows of usage in a month without a state directory.
    pub const USAGE_ROWS_IN_MEMORY: usize = 4096;
    /// Months of usage that are kept, at the least.
    pub const USAGE_MONTHS: usize = 13;
}

/// The relay as a node of a tailnet.
pub mod node {
    /// Tailnets in one relay.
    pub const MAX_TAILNETS: usize = 256;
    /// Ended endpoints and denied requests that are remembered.
    pub const ENDPOINT_HISTORY: usize = 256;
}

/// The config file, the log, the status page and `relayd doctor`.
pub mod operator {
    use std::time::Duration;

    use crate::Rate;

    /// The longest that a drain may take.
    pub const DRAIN_TIME: Duration = Duration::from_secs(3600);
    /// A config file, or a file that holds a token or a secret.
    pub const CONFIG_FILE_BYTES: usize = 1 << 20;
    /// Log lines of one kind, at level `info` and above. Further ones are counted and left out.
    pub const LOG_LINES: Rate = Rate::new(20, 200);
    /// Lines about refused logins, and again about denied endpoints, which anyone can cause. The metrics count them all.
    pub const REFUSAL_LINES: Rate = Rate::per_minute(1, 20);
    /// Log lines that wait for standard error. Further ones are counted and left out.
    pub const LOG_BACKLOG: usize = 4096;
    /// Clients, and endpoints, that the status lists: the busiest.
    pub const STATUS_ROWS: usize = 200;
    /// Top talkers that it lists.
    pub const TOP_TALKERS: usize = 10;
    /// Guest keys that are valid at once. A further request gets 503.
    pub const GUESTS: usize = 32;
    /// How long a guest key is valid. Its connections are then closed.
    pub const GUEST_LIFETIME: Duration = Duration::from_secs(30);
    /// The part of a certificate's life below which the doctor warns. Renewal is due at a third.
    pub const CERTIFICATE_OVERDUE: f64 = 0.2;
}

/// How much evidence makes a problem, and how long it counts.
pub mod problems {
    use std::time::Duration;

    /// Between two looks at the evidence.
    pub const LOOK: Duration = Duration::from_secs(5);
    /// How long an event, such as a refusal or an endpoint that nobody bound, keeps its problem raised.
    pub const RECENT: Duration = Duration::from_secs(45);
    /// How long clients may take to bind an endpoint, and a member or a target to answer.
    pub const ANSWER_TIME: Duration = Duration::from_secs(10);
}

/// Flows that outlive the process, and reloads.
pub mod restart {
    use std::time::Duration;

    /// The time out of service after which stored flows are stale. No flow lasts so long in silence.
    pub const FLOWS_AGE: Duration = Duration::from_secs(10 * 60);
}

/// Shards, their buffers and the handle.
pub mod shard {
    use std::time::Duration;

    /// Shards in one relay.
    pub const MAX_SHARDS: usize = 256;
    /// Events that a slow subscriber may fall behind by.
    pub const EVENT_BACKLOG: usize = 1024;
    /// How long a shutdown waits for queued packets to leave.
    pub const DRAIN: Duration = Duration::from_secs(2);
}

/// Bootstrap DNS and the other pages of the DERP listener.
pub mod site {
    /// Bootstrap names, published or not.
    pub const BOOTSTRAP_NAMES: usize = 1024;
}

/// The connection to a tailnet's control server.
pub mod tailnet {
    /// One frame of the netmap stream. It is parsed as it arrives, never held whole.
    pub const FRAME_BYTES: usize = 64 << 20;
    /// Peers in a netmap, however many frames brought them.
    pub const PEERS: usize = 250_000;
}

/// `relayd tunnel` and its key file.
pub mod tunnel {
    /// Peers of one tunnel. Each has a local socket.
    pub const PEERS: usize = 256;
    /// Forwarded TCP connections of one tunnel, in each direction. Each may hold 4 MiB that is not yet read.
    pub const FORWARDS: usize = 128;
}

/// STUN and the peer relay.
pub mod udp {
    use std::ops::RangeInclusive;
    use std::time::Duration;

    use crate::Rate;

    /// What the operator may ask for instead.
    pub const SOCKET_BYTES_RANGE: RangeInclusive<usize> = (64 << 10)..=(512 << 20);
    /// Peer-relay endpoints in one relay.
    pub const MAX_ENDPOINTS: usize = 65_536;
    /// Busy endpoints for which the bridge is considered at once. Further ones stay on UDP.
    pub const STEERED_ENDPOINTS: usize = 4096;
    /// Endpoints that one key may own.
    pub const MAX_ENDPOINTS_PER_OWNER: usize = 1024;
    /// Node keys that are recorded as parties to one endpoint, besides the pair that a library client names.
    pub const MAX_PARTIES: usize = 8;
    /// Addresses that the peer relay advertises. Clients try every one.
    pub const MAX_ADVERTISED: usize = 32;
    /// How long each of them waits for its response.
    pub const STUN_WAIT: Duration = Duration::from_millis(750);
    /// How long both sides have to bind.
    pub const BIND_LIFETIME: Duration = Duration::from_secs(30);
    /// How long either side of a bound endpoint may be silent.
    pub const STEADY_STATE_LIFETIME: Duration = Duration::from_secs(5 * 60);
    /// STUN replies to one IPv4 address or IPv6 /64. A client needs a few in 20 seconds, so this serves about
    /// 10,000 behind one CGNAT address, and reflects under 2 Mbit/s at a forged one.
    pub const STUN_REPLIES: Rate = Rate::new(2000, 4000);
}

/// Waking less: pauses that let DERP packets gather, and moves between shards.
pub mod wakeups {
    use std::time::Duration;

    /// The most that `--batch-delay` may be, and its default.
    pub const BATCH_DELAY: Duration = Duration::from_millis(1);
}

/// The WireGuard forwarder and hub.
pub mod wireguard {
    use std::time::Duration;

    use crate::Rate;

    /// Forwarded ports in one relay.
    pub const FORWARDS: usize = 64;
    /// Clients that a forwarded port serves on one shard. Each has a socket, and all together get at most half of
    /// the descriptors that clients may hold.
    pub const CLIENTS: usize = 16_384;
    /// Of those, the ones from one IPv4 address or IPv6 /64.
    pub const CLIENTS_PER_IP: usize = 1024;
    /// How long a client and its target may both be silent.
    pub const CLIENT_IDLE: Duration = Duration::from_secs(180);
    /// How long such a client may be silent. It outlasts the usual keep-alive of 25 s.
    pub const UNANSWERED_IDLE: Duration = Duration::from_secs(30);
    /// Members of the hub. Each initiation is checked against every one.
    pub const MEMBERS: usize = 4096;
    /// Handshake messages from one IPv4 address or IPv6 /64.
    pub const HANDSHAKES_PER_SOURCE: Rate = Rate::new(200, 1000);
    /// How long they and unconfirmed links last.
    pub const OFFER_LIFETIME: Duration = Duration::from_secs(10);
    /// Links in the hub, of which a session has two.
    pub const LINKS: usize = 262_144;
    /// WireGuard uses a session for at most 180 s.
    pub const LINK_LIFETIME: Duration = Duration::from_secs(190);
}
