//! Keeps the node connected to its home region, where allocation requests arrive.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::limits::node::{HOME_RETRY, HOME_SILENCE};
use relayd_dial::{Backoff, login};
use relayd_sessions::Traits;
use relayd_tailnet::Netmap;
use relayd_wire::derp::{ClientInfo, kind, put_frame};
use relayd_wire::key::SecretKey;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Instant, sleep};

use super::Node;
use super::grants::Allocator;
use super::home::{self, Home};
use crate::allocator::answer_packets;
use crate::context::Context;

pub(super) async fn keep(context: &Context, node: &Node) {
    let (mut updates, mut previous, mut backoff, mut warned) =
        (node.netmap.clone(), None, Backoff::new(HOME_RETRY), false);
    loop {
        let Ok(netmap) =
            updates.wait_for(|netmap| !netmap.regions().is_empty()).await.map(|netmap| netmap.clone())
        else {
            return;
        };
        let (secret, started) = (node.control.node_secret(), Instant::now());
        let connected = async {
            let home = home::choose(context, node, netmap.regions(), previous).await?;
            previous = Some(home.region);
            serve(context, node, &home, &secret).await
        };
        let is_outdated = |now: &std::sync::Arc<Netmap>| {
            now.regions() != netmap.regions() || node.control.node_secret().node_key() != secret.node_key()
        };
        let problem = tokio::select! {
            Err(problem) = connected => Some(problem),
            _ = async { updates.wait_for(is_outdated).await.is_ok() } => None,
        };
        if node.home_region.swap(0, Relaxed) != 0 && backoff.note_connection(started.elapsed()) {
            warned = false;
        }
        if let Some(problem) = problem {
            if !context.stopping.is_cancelled() && !std::mem::replace(&mut warned, true) {
                tracing::warn!(tailnet = %node.name, "no home region, so clients cannot ask for endpoints: {problem}");
            }
            sleep(backoff.pause()).await;
        }
    }
}

async fn serve(
    context: &Context,
    node: &Node,
    home: &Home,
    secret: &SecretKey,
) -> Result<Infallible, String> {
    let Some(server) = &home.server else {
        let stream =
            crate::derp::attach(context, secret.node_key(), Some(node.name.clone()), Traits::default()).await;
        return converse(context, node, home, stream.map_err(|error| error.to_string())?, Vec::new()).await;
    };
    let (mut stream, early) = home::open(server, node.roots()).await.map_err(|error| error.to_string())?;
    let info = ClientInfo::current();
    let welcome = login(&mut stream, early, secret, &info).await.map_err(|error| error.to_string())?;
    converse(context, node, home, stream, welcome.early).await
}

async fn converse(
    context: &Context,
    node: &Node,
    home: &Home,
    stream: impl AsyncRead + AsyncWrite + Unpin,
    early: Vec<u8>,
) -> Result<Infallible, String> {
    let server = home.server.as_ref().map_or("this relay", |server| &server.host);
    tracing::info!(tailnet = %node.name, region = home.region, server, "reachable in the home region");
    node.home_region.store(home.region, Relaxed);
    node.control.set_home(home.region);

    let (mut allocator, mut opening) = (Allocator::new(context, node), Vec::new());
    if home.server.is_some() {
        put_frame(&mut opening, kind::NOTE_PREFERRED, [&[1]]);
    }
    let answer = |from, packet: &[u8]| allocator.answer(from, packet).map(|answer| (from, answer));
    answer_packets(stream, early, opening, HOME_SILENCE, answer).await
}
