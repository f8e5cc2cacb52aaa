use std::fmt::Display;

use relayd_wire::derp::{
    ClientInfo, HEALTH_TEXT_BYTES, MAGIC, ServerInfo, kind, open_info, put_frame, seal_info, split_key,
};
use relayd_wire::key::{NodeKey, SecretKey};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::frames::send;
use crate::{Error, FrameReader, Step};

/// The result of a login.
#[derive(Debug)]
pub struct Welcome {
    /// The server has proved that it holds this key.
    pub server_key: NodeKey,
    pub info: ServerInfo,
    /// The bytes that were read beyond the login. They start the frames that follow.
    pub early: Vec<u8>,
}

/// Logs in on an upgraded stream, of which `early` has been read already. Follows `derp.NewClient`.
pub async fn login<S>(
    stream: &mut S,
    early: Vec<u8>,
    key: &SecretKey,
    info: &ClientInfo,
) -> Result<Welcome, Error>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let exchange = async {
        let mut frames = FrameReader::new(early);
        let greeting = frames.read(stream).await.map_err(not_derp)?;
        let (server_key, _) = (greeting.body.strip_prefix(MAGIC).and_then(split_key))
            .filter(|_| greeting.kind == kind::SERVER_KEY)
            .ok_or_else(|| not_derp("the first frame is not a server key"))?;

        let shared = key.shared_with(server_key.as_bytes());
        let mut hello = Vec::new();
        put_frame(&mut hello, kind::CLIENT_INFO, [key.node_key().as_bytes(), &seal_info(&shared, info)]);
        send(stream, &hello).await.map_err(hung_up)?;
        loop {
            let frame = frames.read(stream).await.map_err(hung_up)?;
            match frame.kind {
                kind::SERVER_INFO => {
                    let info = open_info(&shared, frame.body)
                        .ok_or_else(|| not_derp("the server's answer is not sealed with its key"))?;
                    return Ok(Welcome { server_key, info, early: frames.into_unread() });
                }
                // An empty Health frame reports no problem.
                kind::HEALTH if !frame.body.is_empty() => {
                    let text = &frame.body[..frame.body.len().min(HEALTH_TEXT_BYTES)];
                    return Err(Error::Refused(String::from_utf8_lossy(text).into_owned()));
                }
                _ => {}
            }
        }
    };
    Step::Login.bounded(exchange).await
}

fn not_derp(cause: impl Display) -> Error {
    Step::Login
        .failed(cause, "Check that this is a DERP server, and that any proxy passes bytes on unchanged.")
}

/// derper refuses a client by closing its connection, in `derpserver.Server.accept`.
fn hung_up(cause: impl Display) -> Error {
    Error::HungUp(cause.to_string())
}
