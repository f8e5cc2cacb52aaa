//! DERP inside a WebSocket, for browsers. Binary messages carry the same byte stream, cut anywhere.
//!
//! tungstenite reads and writes the frame headers. Its own socket is not used, because that holds each message
//! whole and never shrinks: here a payload passes straight on, so a message that stops half way costs nothing.

use std::io::Cursor;

use relayd_common::Pool;
use tungstenite::protocol::frame::FrameHeader;
use tungstenite::protocol::frame::coding::{CloseCode, Control, Data, OpCode};

use crate::Close;

/// A WebSocket message from a client. The largest DERP packet fits twice.
const WEBSOCKET_MESSAGE_BYTES: usize = 128 << 10;
/// A message to a client. With its header it fills one TLS record, and Tailscale's client takes at most 32 KiB.
const WEBSOCKET_CHUNK_BYTES: usize = (16 << 10) - 4;

/// The longest frame header and control payload, by RFC 6455.
const HEADER_BYTES: usize = 14;
const CONTROL_BYTES: usize = 125;
/// The header of a chunk to the client.
const CHUNK_HEADER_BYTES: usize = 4;
/// Payload that is unmasked at a time.
const UNMASK_BYTES: usize = 4096;

/// The server's side of one WebSocket whose handshake is done.
#[derive(Debug, Default)]
pub struct WebSocket {
    /// The start of a header, or else of a ping's payload.
    partial: Vec<u8>,
    frame: Option<Frame>,
    /// The bytes so far of a message that is to be continued.
    message: Option<u64>,
    /// The answer to the latest ping, which is the only one that needs any.
    pong: Option<Vec<u8>>,
}

#[derive(Debug)]
struct Frame {
    opcode: OpCode,
    left: usize,
    /// Rotated so that it starts at the next byte.
    mask: [u8; 4],
}

impl WebSocket {
    /// Passes on the DERP bytes in `input`.
    pub fn decode(&mut self, mut input: &[u8], mut on_bytes: impl FnMut(&[u8])) -> Result<(), Close> {
        let mut space = [0; UNMASK_BYTES];
        while !input.is_empty() {
            if self.frame.is_none() {
                self.read_header(&mut input)?;
            }
            let Some(frame) = &mut self.frame else { continue };
            let piece = input.split_off(..frame.left.min(input.len()).min(UNMASK_BYTES)).unwrap_or_default();
            let payload = &mut space[..piece.len()];
            payload.copy_from_slice(piece);
            for word in payload.chunks_mut(4) {
                for (byte, mask) in word.iter_mut().zip(frame.mask) {
                    *byte ^= mask;
                }
            }
            frame.mask.rotate_left(piece.len() % 4);
            frame.left -= piece.len();
            match frame.opcode {
                OpCode::Data(_) => on_bytes(payload),
                OpCode::Control(Control::Ping) => self.partial.extend_from_slice(payload),
                OpCode::Control(_) => {}
            }
            match self.frame.take_if(|frame| frame.left == 0).map(|frame| frame.opcode) {
                Some(OpCode::Control(Control::Ping)) => self.pong = Some(std::mem::take(&mut self.partial)),
                Some(OpCode::Control(Control::Close)) => return Err(Close::ClientClosed),
                _ => {}
            }
        }
        Ok(())
    }

    fn read_header(&mut self, input: &mut &[u8]) -> Result<(), Close> {
        let known = self.partial.len();
        self.partial.extend_from_slice(&input[..input.len().min(HEADER_BYTES - known)]);
        let mut cursor = Cursor::new(&self.partial);
        let Some((header, length)) = FrameHeader::parse(&mut cursor).map_err(|_| Close::BadWebSocket)? else {
            *input = &input[self.partial.len() - known..];
            return Ok(());
        };
        *input = &input[cursor.position() as usize - known..];
        self.partial.clear();

        let has_extension = header.rsv1 || header.rsv2 || header.rsv3;
        let mask = header.mask.filter(|_| !has_extension).ok_or(Close::BadWebSocket)?;
        match (header.opcode, self.message) {
            (OpCode::Control(_), _) if header.is_final && length <= CONTROL_BYTES as u64 => {}
            (OpCode::Data(Data::Binary), None) | (OpCode::Data(Data::Continue), Some(_)) => {
                let total = self.message.unwrap_or(0).saturating_add(length);
                if total > WEBSOCKET_MESSAGE_BYTES as u64 {
                    return Err(Close::OversizedFrame);
                }
                self.message = (!header.is_final).then_some(total);
            }
            _ => return Err(Close::BadWebSocket),
        }
        self.frame = Some(Frame { opcode: header.opcode, left: length as usize, mask });
        Ok(())
    }

    pub fn owes_pong(&self) -> bool {
        self.pong.is_some()
    }

    /// Replaces a batch of DERP bytes by the frames that carry them, behind any pong.
    pub fn encode(&mut self, batch: &mut Vec<Vec<u8>>, pool: &mut Pool) {
        let framed = |bytes: usize| bytes + bytes.div_ceil(WEBSOCKET_CHUNK_BYTES) * CHUNK_HEADER_BYTES;
        let room = batch.iter().chain(&self.pong).map(|bytes| framed(bytes.len())).sum();
        let mut out = pool.take(room);
        if let Some(payload) = self.pong.take() {
            put_frame(&mut out, OpCode::Control(Control::Pong), &payload);
        }
        for buffer in batch.drain(..) {
            for chunk in buffer.chunks(WEBSOCKET_CHUNK_BYTES) {
                put_frame(&mut out, OpCode::Data(Data::Binary), chunk);
            }
            pool.give(buffer);
        }
        batch.push(out);
    }

    /// The frame that tells the client why its connection ends.
    pub fn close_frame(reason: Close) -> Vec<u8> {
        let code = match reason {
            Close::Shutdown => CloseCode::Away,
            Close::OversizedFrame => CloseCode::Size,
            Close::BadWebSocket => CloseCode::Protocol,
            _ => CloseCode::Normal,
        };
        let mut out = Vec::new();
        put_frame(&mut out, OpCode::Control(Control::Close), &u16::from(code).to_be_bytes());
        out
    }
}

fn put_frame(out: &mut Vec<u8>, opcode: OpCode, payload: &[u8]) {
    // Writing to a vector cannot fail.
    let _ = FrameHeader { opcode, ..FrameHeader::default() }.format(payload.len() as u64, out);
    out.extend_from_slice(payload);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use tungstenite::Message;
    use tungstenite::protocol::Role;
    use tungstenite::protocol::frame::Frame as Fragment;

    use super::*;

    fn from_client(messages: Vec<Message>) -> Vec<u8> {
        let mut client = tungstenite::WebSocket::from_raw_socket(Cursor::new(Vec::new()), Role::Client, None);
        messages.into_iter().for_each(|message| client.send(message).unwrap());
        client.get_ref().get_ref().clone()
    }

    pub fn decode(stream: &[u8], piece: usize) -> (Vec<u8>, Option<Vec<u8>>, Result<(), Close>) {
        let mut socket = WebSocket::default();
        let mut bytes = Vec::new();
        let outcome =
            stream.chunks(piece).try_for_each(|input| socket.decode(input, |more| bytes.extend(more)));
        assert!(socket.partial.capacity() <= 2 * CONTROL_BYTES);
        (bytes, socket.pong, outcome)
    }

    fn fragment(data: Data, length: usize, is_final: bool) -> Message {
        Message::Frame(Fragment::message(vec![7; length], OpCode::Data(data), is_final))
    }

    #[test]
    fn what_rfc_6455_forbids_closes_the_connection() {
        let half = WEBSOCKET_MESSAGE_BYTES / 2 + 1;
        for (messages, close) in [
            (vec![Message::text("a")], Close::BadWebSocket),
            (vec![fragment(Data::Continue, 1, true)], Close::BadWebSocket),
            (vec![fragment(Data::Binary, 1, false), fragment(Data::Binary, 1, true)], Close::BadWebSocket),
            (vec![Message::Ping(vec![0; CONTROL_BYTES + 1].into())], Close::BadWebSocket),
            (
                vec![fragment(Data::Binary, half, false), fragment(Data::Continue, half, true)],
                Close::OversizedFrame,
            ),
            (vec![Message::Close(None)], Close::ClientClosed),
        ] {
            assert_eq!(decode(&from_client(messages), 1000).2, Err(close));
        }
        assert_eq!(decode(&[0x82, 1, 0], 3).2, Err(Close::BadWebSocket), "not masked");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 48, ..Default::default() })]

        #[test]
        fn tungstenites_client_is_understood_however_it_is_cut_and_understands_the_answer(
            lengths in prop::collection::vec(prop_oneof![0..130usize, 0..70_000usize], 1..5),
            piece in prop_oneof![1..16usize, 1..70_000usize],
        ) {
            let payloads: Vec<Vec<u8>> = lengths.iter().map(|&n| (0..n).map(|at| (at % 251) as u8).collect()).collect();
            let messages = payloads.iter().flat_map(|payload| {
                let (first, rest) = payload.split_at(payload.len() / 3);
                let part = |bytes: &[u8], data, last| Message::Frame(Fragment::message(bytes.to_vec(), OpCode::Data(data), last));
                [part(first, Data::Binary, false), Message::Ping("hello".into()), part(rest, Data::Continue, true)]
            });
            let (bytes, pong, outcome) = decode(&from_client(messages.collect()), piece);
            prop_assert!(bytes == payloads.concat() && outcome.is_ok());

            let mut batch = payloads.clone();
            WebSocket { pong, ..WebSocket::default() }.encode(&mut batch, &mut Pool::default());
            let mut client = tungstenite::WebSocket::from_raw_socket(Cursor::new(batch.concat()), Role::Client, None);
            prop_assert_eq!(client.read().unwrap(), Message::Pong("hello".into()));
            let heard: Vec<u8> = std::iter::from_fn(|| client.read().ok()).flat_map(Message::into_data).collect();
            prop_assert!(heard == bytes);
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::tests::decode;

    #[test]
    fn websocket_frames_mean_the_same_however_they_are_cut() {
        relayd_fuzz::bytes(
            &[&[3, 0x02, 0x82, 1, 2, 3, 4, 5, 6, 0x89, 0x81, 0, 0, 0, 0, 9, 0x80, 0x80, 1, 1, 1, 1]],
            |input| {
                if let [piece, stream @ ..] = input {
                    assert_eq!(decode(stream, usize::MAX), decode(stream, usize::from(*piece) + 1));
                }
            },
        );
    }
}
