//! One address of one peer: dial it, hand the connection to a shard, and dial again when it ends.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Reason;
use relayd_common::limits::derp::LOGIN;
use relayd_common::limits::mesh::SILENCE;
use relayd_derp::Close;
use relayd_dial::{Backoff, connect_tcp, explain_tls, login, upgrade};
use relayd_runtime::{Handover, HandshakeStream};
use relayd_sessions::Connection;
use relayd_wire::derp::{ClientInfo, MeshKey, kind, put_frame};
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout};

use crate::base::identity::Identity;
use crate::base::listen::PREFERRED_CONGESTION;
use crate::config::MeshPeer;
use crate::dataplane::derp::{Arrival, Derp, UplinkOwner};
use crate::{MeshLink, NodeKey, Traffic};

/// The first and the longest pause before a link is dialled again.
const RETRY: [Duration; 2] = [Duration::from_millis(200), Duration::from_secs(5)];
/// Between checks that an address still leads to this relay itself.
const SELF_CHECK: Duration = Duration::from_secs(60);
/// How long a link may be idle before TCP probes it, and between probes.
const PROBE: Duration = Duration::from_secs(3);

/// What all uplinks share.
pub(super) struct Dialler {
    pub key: Option<MeshKey>,
    pub identity: Arc<Identity>,
    pub derp: Arc<Derp>,
    /// The servers that an uplink reaches now.
    pub linked: Mutex<BTreeSet<NodeKey>>,
}

pub(super) struct Uplink {
    peer: MeshPeer,
    link: Mutex<MeshLink>,
    connection: Mutex<Option<Arc<Connection>>>,
}

/// Holds a server's place among those that are linked, and closes the connection when the uplink goes.
struct ServerLock<'a> {
    dialler: &'a Dialler,
    uplink: &'a Uplink,
    server: NodeKey,
}

impl Drop for ServerLock<'_> {
    fn drop(&mut self) {
        if let Some(connection) = self.uplink.connection.lock().take() {
            self.dialler.derp.close(&connection, Close::Disconnected);
        }
        self.dialler.linked.lock().remove(&self.server);
    }
}

impl Uplink {
    pub fn new(peer: MeshPeer, address: Option<SocketAddr>) -> Self {
        let link = MeshLink {
            peer: peer.url.to_string(),
            address,
            state: "connecting",
            key: None,
            problem: None,
            sent: Traffic::default(),
        };
        Self { peer, link: Mutex::new(link), connection: Mutex::default() }
    }

    pub fn describe(&self) -> MeshLink {
        let sent = self.connection.lock().as_ref().map(|connection| Traffic::of(&connection.sent));
        MeshLink { sent: sent.unwrap_or_default(), ..self.link.lock().clone() }
    }

    pub fn is_up(&self) -> bool {
        self.connection.lock().is_some()
    }

    fn report(&self, state: &'static str, key: NodeKey) {
        let mut link = self.link.lock();
        if link.state != state {
            tracing::info!(
                peer = link.peer,
                address = link.address.map(tracing::field::display),
                state,
                "mesh link"
            );
        }
        (link.state, link.key, link.problem) = (state, Some(key), None);
    }

    pub fn report_down(&self, problem: String) {
        let mut link = self.link.lock();
        if link.problem.as_ref() != Some(&problem) {
            tracing::warn!(
                peer = link.peer,
                address = link.address.map(tracing::field::display),
                "mesh link down: {problem}"
            );
        }
        (link.state, link.problem) = ("down", Some(problem));
    }

    pub async fn keep(self: Arc<Self>, dialler: Arc<Dialler>, address: SocketAddr) {
        let mut backoff = Backoff::new(RETRY);
        loop {
            let started = Instant::now();
            if let Err(problem) = self.serve(&dialler, address).await {
                self.report_down(problem);
            }
            backoff.note_connection(started.elapsed());
            sleep(backoff.pause()).await;
        }
    }

    async fn serve(&self, dialler: &Dialler, address: SocketAddr) -> Result<(), String> {
        let dialled = timeout(LOGIN, self.dial(dialler, address)).await;
        let (handover, server) =
            dialled.map_err(|_| "the server did not answer in time. Check the firewall.")??;
        if server == dialler.identity.key.node_key() {
            drop(handover);
            self.report("self", server);
            sleep(SELF_CHECK).await;
            return Ok(());
        }
        if !dialler.linked.lock().insert(server) {
            drop(handover);
            self.report("standby", server);
            while dialler.linked.lock().contains(&server) {
                sleep(RETRY[1]).await;
            }
            return Ok(());
        }
        let _claim = ServerLock { dialler, uplink: self, server };

        let mut welcome = Vec::new();
        put_frame(&mut welcome, kind::WATCH_CONNS, []);
        let (adopted, connection) = oneshot::channel();
        let (ended, end) = oneshot::channel();
        let arrival = Arrival::own(handover, dialler.derp.core.table.account(server, None), address);
        let placed = dialler
            .derp
            .place(Arrival { welcome, uplink: Some(UplinkOwner { adopted, ended }), ..arrival })
            .await;
        placed.map_err(|reason| reason.label())?;
        *self.connection.lock() = connection.await.ok();
        // A server with another mesh key accepts the login, and closes at the first mesh frame.
        let mut end = std::pin::pin!(async { end.await.unwrap_or(Close::Shutdown).label() });
        if let Ok(reason) = timeout(RETRY[0], &mut end).await {
            return Err(format!(
                "the server closed the link at once ({reason}). Give both the same mesh key."
            ));
        }
        self.report("up", server);
        Err(format!("the link ended ({}).", end.await))
    }

    async fn dial(&self, dialler: &Dialler, address: SocketAddr) -> Result<(Handover, NodeKey), String> {
        let url = &self.peer.url;
        let socket = connect_tcp(&address.ip().to_string(), address.port())
            .await
            .map_err(|error| error.to_string())?;
        let options = SockRef::from(&socket);
        let watched = options.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE));
        watched.and(options.set_tcp_user_timeout(Some(SILENCE))).map_err(|error| error.to_string())?;
        // The listener has said so at the start if the kernel refuses it.
        let congestion = dialler.derp.congestion.as_deref().unwrap_or(PREFERRED_CONGESTION);
        let _ = options.set_tcp_congestion(congestion.as_bytes());

        let trust = url
            .tls
            .then(|| self.peer.trust.client_config())
            .transpose()
            .map_err(|error| error.to_string())?;
        let connected = HandshakeStream::connect(socket, trust.map(Arc::new), &url.host).await;
        let mut stream = connected.map_err(|error| explain_tls(&error).to_string())?;
        let early = upgrade(&mut stream, url).await.map_err(|error| error.to_string())?;
        let info = ClientInfo { mesh_key: dialler.key.clone(), ..ClientInfo::current() };
        let welcome = login(&mut stream, early, &dialler.identity.key, &info)
            .await
            .map_err(|error| error.to_string())?;
        let mut handover = stream.hand_over().await.map_err(|error| error.to_string())?;
        handover.early_data.splice(..0, welcome.early);
        Ok((handover, welcome.server_key))
    }
}
