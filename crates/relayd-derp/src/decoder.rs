use relayd_common::Pool;
use relayd_common::limits::derp::{PING_BYTES, UNKNOWN_FRAME_BYTES};
use relayd_common::limits::mesh::PRESENCE_FRAME_BYTES;
use relayd_wire::derp::{HEADER_LEN, Header, MAX_PACKET_LEN, PING_LEN, kind};
use relayd_wire::key::KEY_LEN;

use crate::Close;

/// Who is at the other end, which decides the frames that it may send.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Role {
    #[default]
    Client,
    /// Another server of the region, which dialled this one.
    MeshPeer,
    /// Another server of the region, which this one dialled.
    Uplink,
}

/// Cuts a logged-in client's bytes into frames. Only a frame that straddles two inputs is copied.
#[derive(Debug, Default)]
pub struct Decoder {
    partial: Vec<u8>,
    to_skip: usize,
    role: Role,
}

impl Decoder {
    pub(crate) fn of(role: Role) -> Self {
        Self { role, ..Self::default() }
    }

    /// The heap that a half-read frame takes.
    #[inline]
    pub fn buffered(&self) -> usize {
        self.partial.capacity()
    }

    /// Calls `on_frame` with the kind and body of each whole frame of a known kind.
    #[inline]
    pub fn feed(
        &mut self,
        mut input: &[u8],
        pool: &mut Pool,
        mut on_frame: impl FnMut(u8, &[u8], &mut Pool) -> Result<(), Close>,
    ) -> Result<(), Close> {
        while !input.is_empty() {
            if self.partial.is_empty()
                && self.to_skip == 0
                && let Some(header) = Header::peek(input)
                && let Some((frame, rest)) = input.split_at_checked(header.frame_len())
            {
                if is_wanted(header, self.role)? {
                    on_frame(header.kind, &frame[HEADER_LEN..], pool)?;
                }
                input = rest;
            } else if let Some(kind) = self.gather(&mut input, pool)? {
                let frame = std::mem::take(&mut self.partial);
                on_frame(kind, &frame[HEADER_LEN..], pool)?;
                pool.give(frame);
            }
        }
        Ok(())
    }

    /// Takes the next bytes of a straddling frame, and returns its kind once it is whole.
    fn gather(&mut self, input: &mut &[u8], pool: &mut Pool) -> Result<Option<u8>, Close> {
        let mut take = |most: usize| input.split_off(..most.min(input.len())).unwrap_or_default();
        if self.to_skip > 0 {
            self.to_skip -= take(self.to_skip).len();
            return Ok(None);
        }
        let wanted = Header::peek(&self.partial).map_or(HEADER_LEN, Header::frame_len);
        let piece = take(wanted - self.partial.len());
        // Room follows the bytes that came, not the length that the client claims.
        pool.grow(&mut self.partial, piece.len());
        self.partial.extend_from_slice(piece);

        let Some(header) = Header::peek(&self.partial) else { return Ok(None) };
        if !is_wanted(header, self.role)? {
            self.to_skip = header.body_len;
            pool.give(std::mem::take(&mut self.partial));
        }
        Ok((self.partial.len() == header.frame_len()).then_some(header.kind))
    }
}

/// Whether to deliver a frame or skip it. A header alone is enough to refuse it.
#[inline]
fn is_wanted(header: Header, role: Role) -> Result<bool, Close> {
    let (wanted, least, most) = match (header.kind, role) {
        (kind::SEND_PACKET, Role::Client | Role::MeshPeer) => (true, KEY_LEN, KEY_LEN + MAX_PACKET_LEN),
        (kind::PING, _) => (true, PING_LEN, PING_BYTES),
        (kind::NOTE_PREFERRED, Role::Client | Role::MeshPeer) => (true, 1, 1),
        (kind::FORWARD_PACKET | kind::WATCH_CONNS | kind::CLOSE_PEER, Role::Client) => {
            return Err(Close::NotMeshPeer);
        }
        (kind::FORWARD_PACKET, Role::MeshPeer) => (true, 2 * KEY_LEN, 2 * KEY_LEN + MAX_PACKET_LEN),
        (kind::WATCH_CONNS, Role::MeshPeer) => (true, 0, 0),
        (kind::CLOSE_PEER, Role::MeshPeer) => (true, KEY_LEN, KEY_LEN),
        (kind::PEER_PRESENT | kind::PEER_GONE, Role::Uplink) => (true, KEY_LEN, PRESENCE_FRAME_BYTES),
        _ => (false, 0, UNKNOWN_FRAME_BYTES),
    };
    match header.body_len {
        length if length < least => Err(Close::MalformedFrame),
        length if length > most => Err(Close::OversizedFrame),
        _ => Ok(wanted),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use relayd_wire::derp::put_frame;

    use super::*;

    type Frames = Vec<(u8, Vec<u8>)>;

    fn decode(stream: &[u8], piece: usize) -> (Frames, Result<(), Close>) {
        let mut decoder = Decoder::default();
        let mut pool = Pool::default();
        let mut frames = Vec::new();
        let outcome = stream.chunks(piece).try_for_each(|input| {
            decoder.feed(input, &mut pool, |kind, body, _| {
                frames.push((kind, body.to_vec()));
                Ok(())
            })
        });
        (frames, outcome)
    }

    #[test]
    fn a_header_alone_is_enough_to_refuse() {
        for (header, close) in [
            ([kind::SEND_PACKET, 0, 1, 0, 33], Close::OversizedFrame),
            ([kind::SEND_PACKET, 0, 0, 0, 31], Close::MalformedFrame),
            ([kind::PING, 0, 0, 0, 7], Close::MalformedFrame),
            ([kind::WATCH_CONNS, 0, 0, 0, 0], Close::NotMeshPeer),
            ([0x77, 0xff, 0xff, 0xff, 0xff], Close::OversizedFrame),
        ] {
            assert_eq!(decode(&header, 5).1, Err(close), "{header:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 128, ..Default::default() })]

        #[test]
        fn any_split_gives_the_known_frames(
            frames in prop::collection::vec((any::<bool>(), prop_oneof![0..40usize, 0..=MAX_PACKET_LEN]), 0..12),
            piece in prop_oneof![1..9usize, 1..70_000usize],
        ) {
            let mut stream = Vec::new();
            let mut expected = Frames::new();
            for (number, (known, length)) in frames.into_iter().enumerate() {
                let body = vec![number as u8; length + if known { KEY_LEN } else { 0 }];
                put_frame(&mut stream, if known { kind::SEND_PACKET } else { 0x77 }, [&body]);
                expected.extend(known.then_some((kind::SEND_PACKET, body)));
            }
            prop_assert!(decode(&stream, piece) == (expected, Ok(())));
        }

        #[test]
        fn junk_has_the_same_outcome_however_it_is_split(
            junk in prop::collection::vec(prop_oneof![4 => Just(0u8), 2 => 0..0x15u8, 1 => any::<u8>()], 1..300),
            piece in 1..20usize,
        ) {
            prop_assert_eq!(decode(&junk, piece), decode(&junk, junk.len()));
        }
    }
}
