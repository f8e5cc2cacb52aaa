//! The netmap stream: JSON, each frame behind a little-endian length.

use std::io::{self, BufReader, Read};

use bytes::{Buf, Bytes};
use http_body_util::BodyExt;
use hyper::body::Body;
use relayd_common::limits::tailnet::FRAME_BYTES;
use tokio::sync::mpsc;

use crate::fault::Fault;
use crate::message::MapResponse;
use crate::netmap::{Contents, Netmap};

/// Pieces of a frame that wait for the parser.
const FRAME_PIECES: usize = 8;

pub struct Frames<B> {
    body: B,
    pending: Bytes,
}

impl<B: Body<Data = Bytes, Error: Into<Fault>> + Unpin> Frames<B> {
    pub fn new(body: B) -> Self {
        Self { body, pending: Bytes::new() }
    }

    /// A large tailnet's frame is tens of megabytes, of which little is kept. So it is parsed as it arrives,
    /// off the runtime's threads.
    pub async fn next(&mut self) -> Result<MapResponse, Fault> {
        let mut length = [0; 4];
        for byte in &mut length {
            *byte = self.take(1).await?.get_u8();
        }
        let mut left = u32::from_le_bytes(length) as usize;
        if left > FRAME_BYTES {
            return Err(Fault::unreachable(format_args!(
                "a netmap of {left} bytes is over the limit of {FRAME_BYTES}"
            )));
        }
        let (pieces, queue) = mpsc::channel(FRAME_PIECES);
        let parser = tokio::task::spawn_blocking(|| parse(Pieces { queue, current: Bytes::new() }));
        while left > 0 {
            let piece = self.take(left).await?;
            left -= piece.len();
            if pieces.send(piece).await.is_err() {
                break;
            }
        }
        drop(pieces);
        parser.await.map_err(Fault::unreachable)?.map_err(Fault::unreachable)
    }

    /// At least one byte.
    async fn take(&mut self, most: usize) -> Result<Bytes, Fault> {
        while self.pending.is_empty() {
            let frame =
                self.body.frame().await.ok_or_else(|| Fault::unreachable("it ended the netmap stream"))?;
            self.pending = frame.map_err(Into::into)?.into_data().unwrap_or_default();
        }
        Ok(self.pending.split_to(most.min(self.pending.len())))
    }
}

struct Pieces {
    queue: mpsc::Receiver<Bytes>,
    current: Bytes,
}

impl Read for Pieces {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.current.is_empty() {
            self.current = self.queue.blocking_recv().unwrap_or_default();
        }
        (&mut self.current).reader().read(out)
    }
}

fn parse(json: impl Read) -> Result<MapResponse, String> {
    serde_json::from_reader(BufReader::new(json)).map_err(|error| format!("its netmap is malformed: {error}"))
}

/// The netmap that the first frame of a stream describes.
pub fn read_netmap(json: impl Read) -> Result<Netmap, String> {
    let mut contents = Contents::default();
    contents.apply(parse(json)?)?;
    Ok(Netmap::new(contents))
}
