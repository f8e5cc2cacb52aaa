//! Routing: a connection's bytes become frames, and each packet joins a parcel for its receiver.
//!
//! A read usually holds many packets for few receivers. They are copied once, into those receivers' parcels, and everything
//! after that is paid for once for each parcel.

use std::sync::Arc;
use std::time::Duration;

use relayd_common::{Bucket, Moment, Pool, Rate};
use relayd_sessions::{Connection, Destinations, Table};
use relayd_wire::derp::{Gone, HEADER_LEN, Header, MAX_PACKET_LEN, PING_LEN, kind, split_key};
use relayd_wire::disco::{self, DISCO_PACKET_BYTES, PONG_LEN, looks_like_disco};
use relayd_wire::key::{KEY_LEN, NodeKey};

use crate::mesh::MeshState;
use crate::{Close, Command, Counters, Discard, Lane, Outbox, PacketCount, Pong};

/// A change of home before this is the client's first word, and no move.
const SETTLED: Duration = Duration::from_secs(5);
/// A frame of an unknown kind, which is skipped without being stored.
const UNKNOWN_FRAME_BYTES: usize = 10 << 20;
/// The body of a ping.
const PING_BYTES: usize = 1000;
/// "Not here" answers to one connection.
const NOT_HERE_RATE: Rate = Rate::new(1, 3);
/// Packets from one connection that may use the disco lane. Further ones wait with the data.
const DISCO_RATE: Rate = Rate::new(50, 100);
/// The body of a presence frame. Today's have at most 51 bytes.
const PRESENCE_FRAME_BYTES: usize = 1024;

/// What a shard lends a sender while it handles one read.
pub struct Turn<'a> {
    pub table: &'a Table,
    pub counters: &'a Counters,
    pub outbox: &'a mut Outbox,
    pub now: Moment,
}

/// The half of a logged-in connection that reads: it turns frames into parcels.
pub struct Sender {
    decoder: Decoder,
    router: Router,
}

struct Router {
    connection: Arc<Connection>,
    destinations: Destinations,
    received: PacketCount,
    disco: Bucket,
    not_here: Bucket,
    mesh: Option<Box<MeshState>>,
}

impl Sender {
    pub fn new(connection: Arc<Connection>) -> Self {
        let role = match (connection.route.is_uplink(), connection.flags.mesh_peer) {
            (true, _) => Role::Uplink,
            (false, true) => Role::MeshPeer,
            (false, false) => Role::Client,
        };
        let router = Router {
            connection,
            destinations: Destinations::default(),
            received: PacketCount::default(),
            disco: Bucket::default(),
            not_here: Bucket::default(),
            mesh: None,
        };
        Self { decoder: Decoder::of(role), router }
    }

    /// Handles the next bytes of the stream. The frames before a bad one are still delivered.
    #[inline]
    pub fn feed(&mut self, bytes: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) -> Result<(), Close> {
        self.router.note_speaker(bytes, turn);
        self.decoder.feed(bytes, pool, |kind, body, pool| self.router.handle(kind, body, turn, pool))
    }

    /// The same, except that a packet is dropped unless `may_pass` allows it.
    #[cold]
    pub fn feed_over_quota(
        &mut self,
        bytes: &[u8],
        turn: &mut Turn<'_>,
        pool: &mut Pool,
        may_pass: &dyn Fn(&[u8]) -> bool,
    ) -> Result<(), Close> {
        self.router.note_speaker(bytes, turn);
        self.decoder.feed(bytes, pool, |kind, body, pool| {
            let packet = match kind {
                kind::SEND_PACKET => body.get(KEY_LEN..),
                kind::FORWARD_PACKET => body.get(2 * KEY_LEN..),
                _ => None,
            };
            let Some(dropped) = packet.filter(|packet| !may_pass(packet)) else {
                return self.router.handle(kind, body, turn, pool);
            };
            self.router.received += PacketCount::packet(dropped);
            turn.counters.discards.add_packet(Discard::OverQuota, dropped);
            Ok(())
        })
    }

    /// The heap that a half-read frame takes.
    #[inline]
    pub fn buffered(&self) -> usize {
        self.decoder.buffered()
    }

    /// Frees a half-read frame, for a connection that has ended.
    pub fn abandon(&mut self) {
        self.decoder = Decoder::default();
    }

    /// Frees the sender's caches of its peers.
    pub fn shrink(&mut self, table: &Table) {
        self.router.destinations.clear();
        table.forget_departed(&self.router.connection.account);
    }

    /// Counts the turn's packets, once for all of them, and returns how many they were.
    #[inline]
    pub fn end_turn(&mut self, counters: &Counters) -> u32 {
        let PacketCount { packets, bytes } = std::mem::take(&mut self.router.received);
        self.router.connection.received.add(packets.into(), bytes.into());
        let total =
            if self.router.connection.is_mesh() { &counters.received_in_mesh } else { &counters.received };
        total.add(packets.into(), bytes.into());
        // A server sends an uplink frames that a client would not.
        if let skipped @ 1.. = std::mem::take(&mut self.decoder.skipped)
            && !self.router.connection.is_mesh()
        {
            counters.unknown_frames.add(skipped.into());
        }
        packets
    }

    /// Takes the connection, and every route through it, out of the table.
    pub fn leave(&mut self, table: &Table, outbox: &mut Outbox) {
        let Router { connection, mesh, .. } = &mut self.router;
        outbox.announce_gone(&connection.account, connection.route, table);
        if let Some(mesh) = mesh {
            mesh.forget_all(connection.route, table, outbox);
        }
    }
}

impl Router {
    #[inline]
    fn note_speaker(&self, bytes: &[u8], turn: &mut Turn<'_>) {
        if !bytes.is_empty() && self.connection.account.note_speaker(self.connection.route) {
            turn.outbox.commands.push(Command::Contested);
        }
    }

    /// The dispatch of derpserver's `sclient.run`. The decoder lets through only the kinds that the connection's role may send.
    #[inline(always)]
    fn handle(&mut self, kind: u8, body: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) -> Result<(), Close> {
        let route = self.connection.route;
        let keyed = || split_key(body).ok_or(Close::MalformedFrame);
        match kind {
            kind::SEND_PACKET => {
                let (destination, payload) = keyed()?;
                self.send(&destination, payload, turn, pool);
            }
            kind::FORWARD_PACKET => {
                let (source, rest) = keyed()?;
                let (destination, payload) = split_key(rest).ok_or(Close::MalformedFrame)?;
                self.deliver_forwarded(&source, &destination, payload, turn, pool);
            }
            kind::PING => {
                let token = body.get(..PING_LEN).ok_or(Close::MalformedFrame)?;
                turn.counters.pings.add(1);
                turn.outbox.control(route, kind::PONG, [token], pool);
            }
            kind::NOTE_PREFERRED => self.note_preferred(body != [0], turn),
            kind::WATCH_CONNS => turn.outbox.commands.push(Command::Watch),
            kind::CLOSE_PEER => turn.outbox.commands.push(Command::ClosePeer(keyed()?.0)),
            kind::PEER_PRESENT => self.mesh.get_or_insert_default().learn(keyed()?.0, route, turn.table),
            // "Not here" answers one packet, and may be older than the key's latest presence.
            kind::PEER_GONE if keyed()?.1.first() == Some(&(Gone::NotHere as u8)) => {}
            kind::PEER_GONE => {
                self.mesh.get_or_insert_default().forget(&keyed()?.0, route, turn.table, turn.outbox)
            }
            _ => {}
        }
        Ok(())
    }

    /// Follows derpserver's `setPreferred`.
    fn note_preferred(&self, is_home: bool, Turn { counters, now, .. }: &Turn<'_>) {
        if self.connection.set_home(is_home) != is_home {
            if is_home { &counters.homes_gained } else { &counters.homes_lost }.add(1);
            counters.home_moves[usize::from(is_home)]
                .add((now.since(self.connection.since) > SETTLED).into());
        }
    }

    /// Follows derpserver's `handleFrameSendPacket`.
    #[inline(always)]
    fn send(&mut self, destination: &NodeKey, payload: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) {
        self.received += PacketCount::packet(payload);
        if looks_like_disco(payload) && !self.connection.is_mesh() {
            turn.counters.received_disco.add(1);
        }
        let from = self.connection.route;
        let source = self.connection.account.key;
        let Some((to, tenant)) =
            self.destinations.route_and_tenant(destination, turn.table, &self.connection.account)
        else {
            return self.discard(destination, payload, turn, pool);
        };
        if payload.len() == PONG_LEN && returns_by_udp(&source, destination, payload, turn) {
            return;
        }
        if payload.len() == disco::PING_LEN && looks_like_disco(payload) {
            self.connection.account.await_pong(*destination, None, turn.now);
        }
        let own_tenant = self.connection.account.tenant_id();
        let is_foreign = tenant != 0 && tenant != own_tenant;
        let lane =
            if is_foreign { Lane::Foreign(own_tenant) } else { lane(payload, &mut self.disco, turn.now) };
        if to.is_uplink() {
            turn.counters.forwarded_out.add(1);
        }
        turn.outbox.post(from, to, lane, [&source, destination], payload, pool);
    }

    /// Follows derpserver's `handleFrameForwardPacket`: a packet is forwarded one hop only.
    #[inline]
    fn deliver_forwarded(
        &mut self,
        source: &NodeKey,
        destination: &NodeKey,
        payload: &[u8],
        turn: &mut Turn<'_>,
        pool: &mut Pool,
    ) {
        self.received += PacketCount::packet(payload);
        turn.counters.forwarded_in.add(1);
        let route = self.destinations.route_forwarded(destination, turn.table);
        let Some(to) = route.filter(|to| !to.is_uplink()) else {
            return turn.counters.discards.add_packet(Discard::UnknownDestination, payload);
        };
        let mesh = self.mesh.get_or_insert_default();
        if mesh.is_kept_out(source, turn.table, turn.now) {
            return turn.counters.discards.add_packet(Discard::Blocked, payload);
        }
        if payload.len() == PONG_LEN && returns_by_udp(source, destination, payload, turn) {
            return;
        }
        mesh.note_recipient(source, destination, turn.table, turn.now);
        let (from, disco) = mesh.sender(source);
        turn.outbox.post(from, to, lane(payload, disco, turn.now), [source, destination], payload, pool);
    }

    /// Answers "not here" within a rate, as derpserver's `requestPeerGoneWriteLimited` does.
    #[cold]
    fn discard(&mut self, destination: &NodeKey, payload: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) {
        turn.counters.discards.add_packet(Discard::UnknownDestination, payload);
        if looks_like_disco(payload) && self.not_here.take(NOT_HERE_RATE, turn.now) {
            turn.counters.not_here.add(1);
            let body = [destination.as_bytes(), &[Gone::NotHere as u8][..]];
            turn.outbox.control(self.connection.route, kind::PEER_GONE, body, pool);
        }
    }
}

/// Anyone can fake the disco prefix, so it buys only a little priority.
#[inline]
fn lane(payload: &[u8], disco: &mut Bucket, now: Moment) -> Lane {
    let is_disco = looks_like_disco(payload) && payload.len() <= DISCO_PACKET_BYTES;
    if is_disco && disco.take(DISCO_RATE, now) { Lane::Disco } else { Lane::Data }
}

/// Takes a pong off DERP if its ping came through the half bridge.
#[cold]
fn returns_by_udp(source: &NodeKey, destination: &NodeKey, payload: &[u8], turn: &mut Turn<'_>) -> bool {
    let Some(&packet) = payload.first_chunk().filter(|_| looks_like_disco(payload)) else { return false };
    let vni = turn.table.find(destination).and_then(|account| account.take_awaited_pong(source, turn.now));
    turn.outbox.commands.extend(vni.map(|vni| Command::ReturnPong(Pong { vni, to: *destination, packet })));
    vni.is_some()
}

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
    /// Frames that it has skipped, until they are counted.
    skipped: u32,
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
                } else {
                    self.skipped += 1;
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
            self.skipped += 1;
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
