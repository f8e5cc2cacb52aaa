//! An HTTP/1.1 upgrade or CONNECT, after which the caller keeps the stream.

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use crate::frames::send;

/// The head of the reply to an upgrade.
const REPLY_HEAD_BYTES: usize = 16 << 10;
/// Header lines in that reply.
const REPLY_HEADERS: usize = 100;

pub(crate) enum Fault {
    Status(u16),
    /// Status 407, with the schemes that the proxy offers.
    ProxyWants(Vec<String>),
    /// No HTTP reply came, for this reason.
    Broken(String),
}

/// Sends `request`, reads the head of the reply, and returns the bytes that were read beyond it.
pub(crate) async fn exchange<S>(
    stream: &mut S,
    request: &str,
    is_wanted: fn(u16) -> bool,
) -> Result<Vec<u8>, Fault>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let broken = |error: std::io::Error| Fault::Broken(error.to_string());
    send(stream, request.as_bytes()).await.map_err(broken)?;
    let mut reply = Vec::with_capacity(REPLY_HEAD_BYTES);
    while reply.len() < REPLY_HEAD_BYTES {
        if stream.read_buf(&mut reply).await.map_err(broken)? == 0 {
            return Err(Fault::Broken("the server closed the connection".into()));
        }
        if let Some(length) = head_length(&reply, is_wanted)? {
            return Ok(reply.split_off(length));
        }
    }
    Err(Fault::Broken(format!("the head of the reply is over {REPLY_HEAD_BYTES} bytes")))
}

/// `None` means that the head is incomplete.
fn head_length(reply: &[u8], is_wanted: fn(u16) -> bool) -> Result<Option<usize>, Fault> {
    let mut headers = [httparse::EMPTY_HEADER; REPLY_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    match (head.parse(reply), head.code) {
        (Err(error), _) => Err(Fault::Broken(format!("the reply is not HTTP ({error})"))),
        (Ok(httparse::Status::Partial), Some(407)) => Ok(None),
        (_, Some(407)) => {
            let offers = head.headers.iter().filter(|it| it.name.eq_ignore_ascii_case("proxy-authenticate"));
            let scheme = |value| Some(String::from_utf8_lossy(value).split([' ', ',']).next()?.to_owned());
            Err(Fault::ProxyWants(offers.filter_map(|it| scheme(it.value)).collect()))
        }
        (_, Some(code)) if !is_wanted(code) => Err(Fault::Status(code)),
        (Ok(httparse::Status::Complete(length)), _) => Ok(Some(length)),
        (Ok(httparse::Status::Partial), _) => Ok(None),
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn a_reply_and_the_frames_after_it() {
        relayd_fuzz::bytes(
            &[b"HTTP/1.1 101 Switching Protocols\r\nUpgrade: DERP\r\n\r\n\x06\0\0\0\0\x05\0\0\0\x02hi"],
            |reply| {
                let Ok(Some(mut read)) = head_length(reply, |code| code == 101) else { return };
                let mut frames = crate::FrameReader::new(reply[read..].to_vec());
                while let Ok(Some(frame)) = frames.buffered() {
                    read += relayd_wire::derp::HEADER_LEN + frame.body.len();
                }
                assert_eq!(frames.into_unread(), reply[read..]);
            },
        );
    }
}
