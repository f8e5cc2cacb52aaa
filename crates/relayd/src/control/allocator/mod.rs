//! Gives peer-relay endpoints to users of the client library, who ask over DERP at the server's own key.

mod connection;
mod handler;
mod request;
mod service;

use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::allocator::REATTACH;
use relayd_sessions::ConnectionFlags;

pub(crate) use self::connection::answer_packets;
use self::handler::RequestHandler;
#[cfg(feature = "tailnet")]
pub(crate) use self::request::AllocationRequest;
pub(crate) use self::service::Allocator;
use crate::NodeKey;
use crate::dataplane::derp::Derp;

/// Answers requests that are sent to `server`, until the relay stops.
pub(crate) async fn serve(allocator: Arc<Allocator>, derp: Arc<Derp>, server: NodeKey) {
    let Some(secret) = &allocator.secret else { return };
    let mut handler = RequestHandler::new(&allocator, secret);
    let flags = ConnectionFlags { internal: true, ..ConnectionFlags::default() };
    while !derp.core.stopping.is_cancelled() {
        let problem = match derp.attach(server, None, flags).await {
            Ok(stream) => {
                let answer = |from, packet: &[u8]| handler.answer(from, packet);
                let Err(problem) =
                    answer_packets(stream, Vec::new(), Vec::new(), Duration::MAX, answer).await;
                problem
            }
            Err(error) => error.to_string(),
        };
        if !derp.core.stopping.is_cancelled() {
            tracing::warn!("clients cannot ask for endpoints just now: {problem}");
        }
        tokio::time::sleep(REATTACH).await;
    }
}
