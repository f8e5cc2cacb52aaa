//! The DERP connection on which requests for endpoints arrive.

use std::convert::Infallible;
use std::time::Duration;

use relayd_common::limits::node::HOME_WRITE;
use relayd_dial::FrameReader;
use relayd_wire::derp::{kind, put_frame, split_key};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::NodeKey;

/// Writes `reply`, and then sends the packets that `answer` makes of each one that arrives.
pub(crate) async fn answer_packets<Answers: IntoIterator<Item = (NodeKey, Vec<u8>)>>(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    early: Vec<u8>,
    mut reply: Vec<u8>,
    silence: Duration,
    mut answer: impl FnMut(NodeKey, &[u8]) -> Answers,
) -> Result<Infallible, String> {
    let mut frames = FrameReader::new(early);
    loop {
        let write = async { stream.write_all(&reply).await.and(stream.flush().await) };
        timeout(HOME_WRITE, write)
            .await
            .map_err(|_| "the server does not read")?
            .map_err(|error| error.to_string())?;
        reply.clear();
        let read = timeout(silence, frames.read(&mut stream)).await.map_err(|_| "the server fell silent")?;
        let frame = read.map_err(|error| error.to_string())?;
        if frame.kind == kind::PING {
            put_frame(&mut reply, kind::PONG, [frame.body]);
        } else if frame.kind == kind::RECV_PACKET
            && let Some((from, packet)) = split_key(frame.body)
        {
            for (to, packet) in answer(from, packet) {
                put_frame(&mut reply, kind::SEND_PACKET, [to.as_bytes(), &packet]);
            }
        }
    }
}
