//! Keeps the node connected to its home region, where allocation requests arrive, and for a while to former ones.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::{BoxFuture, FutureExt};
use relayd_dial::{Backoff, login};
use relayd_sessions::ConnectionFlags;
use relayd_tailnet::Netmap;
use relayd_wire::derp::{ClientInfo, kind, put_frame};
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep, timeout};

use super::grants::GrantHandler;
use super::home::{self, Home};
use super::node::Node;
use super::tailnets::Handles;
use crate::control::allocator::answer_packets;

/// The first and the longest pause before the home region is dialled again.
const HOME_RETRY: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(15)];
/// How long the home region may send nothing, not even a keep-alive.
const HOME_SILENCE: Duration = Duration::from_secs(130);
/// How long the node stays reachable in a region that is no longer its home.
const FORMER_HOME: Duration = Duration::from_secs(10 * 60);
/// Such regions at once.
const FORMER_HOMES: usize = 2;

pub(super) async fn keep(handles: &Handles, node: &Node) {
    let mut updates = node.netmap.clone();
    while updates.wait_for(|netmap| !netmap.regions().is_empty()).await.is_ok() {
        let secret = node.control.node_secret();
        let is_over = |netmap: &Arc<Netmap>| {
            netmap.regions().is_empty() || node.control.node_secret().node_key() != secret.node_key()
        };
        let presence =
            Presence { handles, node, secret: &secret, home: None, links: RegionConnections::default() };
        tokio::select! {
            () = presence.run() => {}
            _ = async { updates.wait_for(is_over).await.is_ok() } => {}
        }
        node.home_region.store(0, Relaxed);
    }
}

/// Where the node can be reached under one node key.
struct Presence<'a> {
    handles: &'a Handles,
    node: &'a Node,
    secret: &'a SecretKey,
    home: Option<Home>,
    links: RegionConnections<'a>,
}

#[derive(Default)]
struct RegionConnections<'a> {
    /// Ends with the reason.
    home: Option<BoxFuture<'a, Result<Infallible, String>>>,
    /// Clients that have not heard of a move, or that remember where they last met the node, still ask there.
    former: VecDeque<(Home, BoxFuture<'a, ()>)>,
}

impl RegionConnections<'_> {
    /// Serves every link while `work` runs. Fails as soon as the one to the home does.
    async fn serve_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T, String> {
        let links = std::future::poll_fn(|cx| {
            self.former.retain_mut(|(_, link)| link.poll_unpin(cx).is_pending());
            self.home.as_mut().map_or(Poll::Pending, |link| link.poll_unpin(cx))
        });
        tokio::select! {
            Err(problem) = links => {
                self.home = None;
                Err(problem)
            }
            done = work => Ok(done),
        }
    }
}

impl Presence<'_> {
    async fn run(mut self) {
        let Self { handles, node, .. } = self;
        let mut backoff = Backoff::new(HOME_RETRY);
        let mut warned = false;
        loop {
            let started = Instant::now();
            let Err(problem) = self.follow_derp_map().await;
            self.links.home = None;
            if node.home_region.swap(0, Relaxed) != 0 && backoff.note_connection(started.elapsed()) {
                warned = false;
            }
            if !handles.core.stopping.is_cancelled() && !std::mem::replace(&mut warned, true) {
                tracing::warn!(tailnet = %node.name, "no home region, so clients cannot ask for endpoints: {problem}");
            }
            let _ = self.links.serve_during(sleep(backoff.pause())).await;
        }
    }

    /// Chooses anew at each change of the DERP map, and stays reachable while it does.
    async fn follow_derp_map(&mut self) -> Result<Infallible, String> {
        let mut updates = self.node.netmap.clone();
        loop {
            let regions = updates.borrow().regions().to_vec();
            let previous = self.home.as_ref().map(|home| home.region);
            let choice = home::choose(self.handles, self.node, &regions, previous);
            let chosen = self.links.serve_during(choice).await??;
            self.move_to(chosen);
            self.links.former.retain(|(former, _)| former.is_in(&regions));
            let change = async { updates.wait_for(|netmap| netmap.regions() != regions).await.map(drop) };
            self.links.serve_during(change).await?.map_err(|error| error.to_string())?;
        }
    }

    fn move_to(&mut self, home: Home) {
        let Self { handles, node, secret, .. } = *self;
        if self.links.home.is_some() && self.home.as_ref() == Some(&home) {
            return;
        }
        self.links.former.retain(|(former, _)| !former.overlaps(&home));
        if let Some(former) = self.home.replace(home.clone()).filter(|former| !former.overlaps(&home)) {
            self.links.former.push_front((former.clone(), linger(handles, node, former, secret).boxed()));
            self.links.former.truncate(FORMER_HOMES);
        }
        node.home_region.store(0, Relaxed);
        self.links.home = Some(async move { serve(handles, node, &home, secret, Role::Home).await }.boxed());
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Home,
    FormerHome,
}

async fn linger(handles: &Handles, node: &Node, former: Home, secret: &SecretKey) {
    let mut backoff = Backoff::new(HOME_RETRY);
    let stay = async {
        loop {
            let Err(problem) = serve(handles, node, &former, secret, Role::FormerHome).await;
            tracing::debug!(tailnet = %node.name, region = former.region, "lost a former home region: {problem}");
            sleep(backoff.pause()).await;
        }
    };
    let _ = timeout(FORMER_HOME, stay).await;
}

async fn serve(
    handles: &Handles,
    node: &Node,
    home: &Home,
    secret: &SecretKey,
    role: Role,
) -> Result<Infallible, String> {
    let Some(server) = &home.server else {
        let stream =
            handles.derp.attach(secret.node_key(), Some(node.name.clone()), ConnectionFlags::default()).await;
        return answer_requests(
            handles,
            node,
            home,
            role,
            stream.map_err(|error| error.to_string())?,
            Vec::new(),
        )
        .await;
    };
    let (mut stream, early) = home::open(server, node.roots()).await.map_err(|error| error.to_string())?;
    let info = ClientInfo::current();
    let welcome = login(&mut stream, early, secret, &info).await.map_err(|error| error.to_string())?;
    answer_requests(handles, node, home, role, stream, welcome.early).await
}

async fn answer_requests(
    handles: &Handles,
    node: &Node,
    home: &Home,
    role: Role,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    early: Vec<u8>,
) -> Result<Infallible, String> {
    let server = home.server.as_ref().map_or("this relay", |server| &server.host);
    if role == Role::Home {
        tracing::info!(tailnet = %node.name, region = home.region, server, "reachable in the home region");
        node.is_own_home.store(home.server.is_none(), Relaxed);
        node.home_region.store(home.region, Relaxed);
        node.control.set_home(home.region);
    }

    let mut allocator = GrantHandler::new(handles, node);
    let mut opening = Vec::new();
    if role == Role::Home && home.server.is_some() {
        put_frame(&mut opening, kind::NOTE_PREFERRED, [&[1]]);
    }
    let answer = |from, packet: &[u8]| allocator.answer(from, packet).map(|answer| (from, answer));
    answer_packets(stream, early, opening, HOME_SILENCE, answer).await
}
