use std::net::SocketAddr;
use std::time::Duration;

use crate::context::Context;
use crate::{EndpointRecord, EndpointSession, NodeKey, Traffic};

/// Who is using the relay now.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sessions {
    /// DERP connections. A key that is connected twice appears twice.
    pub clients: Vec<ClientSession>,
    /// Peer-relay endpoints.
    pub endpoints: Vec<EndpointSession>,
    /// The latest endpoints that ended and requests that were denied, the newest first.
    pub endpoint_history: Vec<EndpointRecord>,
    /// The tailnets that the relay is a node of.
    pub tailnets: Vec<TailnetSession>,
    /// The links to the other servers of the region.
    pub mesh: Vec<crate::MeshLink>,
    /// The forwarded UDP ports, in the order in which they were configured.
    pub forwarded_ports: Vec<crate::ForwardedPort>,
    /// The members of the WireGuard hub.
    pub hub_members: Vec<crate::HubMember>,
}

/// The relay's membership of one tailnet.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TailnetSession {
    /// The name that it was configured under.
    pub name: String,
    /// `connecting`, `needs_login`, `needs_approval`, `rejected`, `connected` or `unreachable`.
    pub state: &'static str,
    /// The relay's key in this tailnet.
    pub node_key: NodeKey,
    /// The DERP region in which clients can reach the relay now.
    pub home_region: Option<u32>,
    /// The nodes that the policy lets the relay see.
    pub peers: usize,
    /// The link at which to log the relay in, while it waits for that.
    pub login_url: Option<String>,
    /// What is wrong, and the fix.
    pub problem: Option<String>,
    /// The fix, if no grant lets any node use the peer relay.
    pub(crate) missing_grant: Option<&'static str>,
}

/// One DERP connection.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientSession {
    /// The client's key.
    pub key: NodeKey,
    /// Where it connects from.
    pub address: SocketAddr,
    /// The tenant that admission gave it.
    pub tenant: Option<String>,
    /// How its key got in: `open`, `fail_open`, `netmap` or `vouched`. Mesh peers and the relay's own nodes
    /// are exempt.
    pub admission: Option<&'static str>,
    /// The shard that serves it.
    pub shard: usize,
    /// What encrypts it: `off`, `rustls` or `kernel`.
    pub tls: &'static str,
    /// How long it has been connected.
    pub age: Duration,
    /// Whether it calls this relay its home.
    pub home: bool,
    /// Whether packets for its key go to this connection, rather than to a duplicate.
    pub active: bool,
    /// What it sent to the relay.
    pub received: Traffic,
    /// What the relay wrote to it.
    pub sent: Traffic,
}

impl Sessions {
    pub(crate) fn gather(context: &Context) -> Self {
        let now = context.clock.now();
        let describe =
            |(connection, active): (std::sync::Arc<relayd_sessions::Connection>, bool)| ClientSession {
                key: connection.account.key,
                address: connection.address,
                tenant: connection.account.tenant().as_deref().map(str::to_owned),
                admission: connection.account.pass().map(|pass| pass.grounds.label()),
                shard: connection.route.shard(),
                tls: connection.traits.tls.label(),
                age: now.since(connection.since),
                home: connection.is_home(),
                active,
                received: Traffic::of(&connection.received),
                sent: Traffic::of(&connection.sent),
            };
        let mut clients: Vec<_> = context.table.connections().into_iter().map(describe).collect();
        clients.sort_by_key(|client| (client.key, client.age));
        Self {
            clients,
            endpoints: context.udp.sessions(&context.table, now),
            endpoint_history: context.history.records(now),
            mesh: context.mesh.links(),
            forwarded_ports: context.wireguard.forwarded_ports(),
            hub_members: context.wireguard.hub_members(),
            tailnets: context.tailnets.sessions(),
        }
    }
}
