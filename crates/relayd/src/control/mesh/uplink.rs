//! One address of one peer: dial it, hand the connection to a shard, and dial again when it ends.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Reason;
use relayd_common::limits::derp::LOGIN;
use relayd_common::limits::mesh::SILENCE;
use relayd_derp::Close;
use relayd_dial::{Backoff, Trust, connect_tcp, explain_tls, login, upgrade};
use relayd_runtime::{Handover, HandshakeStream};
use relayd_sessions::Connection;
use relayd_wire::derp::{ClientInfo, MeshKey, kind, put_frame};
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, sleep, timeout};

use super::introduction::{self, Failure};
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
/// Between two tries to show a new key to a server that does not have it yet.
const PROVE_AGAIN: Duration = Duration::from_secs(2);

/// What all uplinks share.
pub(super) struct Dialler {
    pub keys: watch::Sender<Vec<MeshKey>>,
    pub identity: Arc<Identity>,
    pub derp: Arc<Derp>,
    /// The servers that an uplink reaches now.
    pub linked: Mutex<BTreeSet<NodeKey>>,
}

pub(super) struct Uplink {
    pub peer: watch::Receiver<MeshPeer>,
    /// Which of the mesh keys is shown next.
    key: AtomicUsize,
    is_refused: AtomicBool,
    link: Mutex<MeshLink>,
    connection: Mutex<Option<Arc<Connection>>>,
}

/// Why a link is down.
pub(super) struct Down {
    problem: String,
    /// The server is up, and the two do not take each other.
    is_refusal: bool,
}

impl<Cause: std::fmt::Display> From<Cause> for Down {
    fn from(cause: Cause) -> Self {
        Self { problem: cause.to_string(), is_refusal: false }
    }
}

fn refusal(problem: impl ToString) -> Down {
    Down { problem: problem.to_string(), is_refusal: true }
}

const OTHER_KEY: &str = "the server has another mesh key, or none. Give both the same mesh key.";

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
    pub fn new(peer: watch::Receiver<MeshPeer>, address: Option<SocketAddr>) -> Self {
        let link = MeshLink {
            peer: peer.borrow().url.to_string(),
            address,
            state: "connecting",
            key: None,
            problem: None,
            sent: Traffic::default(),
        };
        Self {
            peer,
            key: 0.into(),
            is_refused: false.into(),
            link: Mutex::new(link),
            connection: Mutex::default(),
        }
    }

    pub fn describe(&self) -> MeshLink {
        let sent = self.connection.lock().as_ref().map(|connection| Traffic::of(&connection.sent));
        MeshLink { sent: sent.unwrap_or_default(), ..self.link.lock().clone() }
    }

    pub fn is_up(&self) -> bool {
        self.connection.lock().is_some()
    }

    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Relaxed)
    }

    fn report(&self, state: &'static str, key: NodeKey) {
        self.is_refused.store(false, Relaxed);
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

    pub fn report_down(&self, Down { problem, is_refusal }: Down) {
        self.is_refused.store(is_refusal, Relaxed);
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
            if let Err(down) = self.serve(&dialler, address).await {
                // The server may not have the newest key yet.
                self.key.fetch_add(down.is_refusal.into(), Relaxed);
                self.report_down(down);
            }
            backoff.note_connection(started.elapsed());
            sleep(backoff.pause()).await;
        }
    }

    async fn serve(&self, dialler: &Dialler, address: SocketAddr) -> Result<(), Down> {
        let keys = dialler.keys.borrow().clone();
        let key = keys.get(self.key.load(Relaxed) % keys.len().max(1));
        let dialled = timeout(LOGIN, self.dial(dialler, address, key)).await;
        let (handover, server, says_so) =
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
            return Err(refusal(format!(
                "the server closed the link at once ({reason}). Give both the same mesh key."
            )));
        }
        self.report("up", server);
        tokio::select! {
            reason = end => Err(format!("the link ended ({reason}).").into()),
            () = self.keep_proving(dialler, address, key.cloned()), if says_so => Err("there is no mesh key any more.".into()),
        }
    }

    /// Shows the server each new key by a login beside the link, so that it leaves the link up when it drops the old one.
    async fn keep_proving(&self, dialler: &Dialler, address: SocketAddr, mut shown: Option<MeshKey>) {
        let mut keys = dialler.keys.subscribe();
        loop {
            let Some(newest) = keys.borrow_and_update().first().cloned() else { return };
            if shown.as_ref().is_some_and(|shown| shown.matches(&newest)) {
                let _ = keys.changed().await;
            } else if let Ok(Ok((_, _, true))) =
                timeout(LOGIN, self.dial(dialler, address, Some(&newest))).await
            {
                tracing::info!(%address, "the mesh peer has the new mesh key");
                shown = Some(newest);
                self.key.store(0, Relaxed);
            } else {
                sleep(PROVE_AGAIN).await;
            }
        }
    }

    async fn connect(
        &self,
        dialler: &Dialler,
        address: SocketAddr,
        host: &str,
        trust: Option<&Trust>,
    ) -> Result<HandshakeStream, Down> {
        let socket = connect_tcp(&address.ip().to_string(), address.port())
            .await
            .map_err(|error| error.to_string())?;
        let options = SockRef::from(&socket);
        let watched = options.set_tcp_keepalive(&TcpKeepalive::new().with_time(PROBE).with_interval(PROBE));
        watched.and(options.set_tcp_user_timeout(Some(SILENCE))).map_err(|error| error.to_string())?;
        // The listener has said so at the start if the kernel refuses it.
        let congestion = dialler.derp.congestion.as_deref().unwrap_or(PREFERRED_CONGESTION);
        let _ = options.set_tcp_congestion(congestion.as_bytes());

        let config = trust.map(Trust::client_config).transpose()?;
        HandshakeStream::connect(socket, config.map(Arc::new), host).await.map_err(|error| Down {
            is_refusal: error.kind() == std::io::ErrorKind::InvalidData,
            problem: explain_tls(&error).to_string(),
        })
    }

    /// The connection, the server's key, and whether it has said that it takes `key`. derper does not say.
    async fn dial(
        &self,
        dialler: &Dialler,
        address: SocketAddr,
        key: Option<&MeshKey>,
    ) -> Result<(Handover, NodeKey, bool), Down> {
        let MeshPeer { url, trust, .. } = &self.peer.borrow().clone();
        let mut stream = match self.connect(dialler, address, &url.host, url.tls.then_some(trust)).await {
            Err(distrust) if distrust.is_refusal => {
                let keys = dialler.keys.borrow().clone();
                let (host, pinned) = match introduction::ask(url, address, &keys).await {
                    Ok(introduction) => {
                        (introduction.entry.host.to_string(), introduction.pinned.ok_or(distrust)?)
                    }
                    Err(Failure::OtherKey) => return Err(refusal(OTHER_KEY)),
                    Err(Failure::NoAnswer(_)) => return Err(distrust),
                };
                let name = pinned.server_name.as_ref().unwrap_or(&host);
                self.connect(dialler, address, name, Some(&Trust::Pin(pinned.pin.parse()?))).await?
            }
            connected => connected?,
        };
        let early = upgrade(&mut stream, url).await?;
        let info = ClientInfo { mesh_key: key.cloned(), ..ClientInfo::current() };
        let welcome =
            login(&mut stream, early, &dialler.identity.key, &info).await.map_err(|error| match error {
                // A private server takes a wrong key's holder for a stranger.
                relayd_dial::Error::Refused(_) | relayd_dial::Error::HungUp(_) => refusal(OTHER_KEY),
                error => error.into(),
            })?;
        let mut handover = stream.hand_over().await?;
        handover.early_data.splice(..0, welcome.early);
        Ok((handover, welcome.server_key, welcome.info.takes_mesh_key))
    }
}
