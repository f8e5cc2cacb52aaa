use std::sync::Arc;

use relayd_common::limits::derp::{DISCO_PACKET_BYTES, DISCO_RATE, NOT_HERE_RATE};
use relayd_common::{Bucket, Moment, Pool};
use relayd_sessions::{Connection, Destinations, Route, Table};
use relayd_wire::derp::{Gone, PING_LEN, frame_len, kind, put_frame, split_key};
use relayd_wire::disco::looks_like_disco;
use relayd_wire::key::{KEY_LEN, NodeKey};

use crate::decoder::Role;
use crate::mesh::MeshState;
use crate::{Close, Command, Counters, Decoder, Discard, Lane, Outbox, PacketCount};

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
            turn.counters.discards.add_of_kind(Discard::OverQuota, 1, looks_like_disco(dropped));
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
            kind::NOTE_PREFERRED => match (body != [0], self.connection.set_home(body != [0])) {
                (true, false) => turn.counters.homes_gained.add(1),
                (false, true) => turn.counters.homes_lost.add(1),
                _ => {}
            },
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

    /// Follows derpserver's `handleFrameSendPacket`.
    #[inline(always)]
    fn send(&mut self, destination: &NodeKey, payload: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) {
        self.received += PacketCount::packet(payload);
        let from = self.connection.route;
        let source = self.connection.account.key;
        let Some((to, tenant)) =
            self.destinations.route_and_tenant(destination, turn.table, &self.connection.account)
        else {
            return self.discard(destination, payload, turn, pool);
        };
        let own_tenant = self.connection.account.tenant_id();
        let is_foreign = tenant != 0 && tenant != own_tenant;
        let lane =
            if is_foreign { Lane::Foreign(own_tenant) } else { lane(payload, &mut self.disco, turn.now) };
        let address = (from, to, lane);
        if to.is_uplink() {
            turn.counters.forwarded_out.add(1);
            post(
                address,
                kind::FORWARD_PACKET,
                [source.as_bytes(), destination.as_bytes(), payload],
                turn,
                pool,
            );
        } else {
            post(address, kind::RECV_PACKET, [source.as_bytes(), payload], turn, pool);
        }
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
            return turn.counters.discards.add_of_kind(
                Discard::UnknownDestination,
                1,
                looks_like_disco(payload),
            );
        };
        let mesh = self.mesh.get_or_insert_default();
        mesh.note_recipient(source, destination, turn.table, turn.now);
        let (from, disco) = mesh.sender(source);
        post(
            (from, to, lane(payload, disco, turn.now)),
            kind::RECV_PACKET,
            [source.as_bytes(), payload],
            turn,
            pool,
        );
    }

    /// Answers "not here" within a rate, as derpserver's `requestPeerGoneWriteLimited` does.
    #[cold]
    fn discard(&mut self, destination: &NodeKey, payload: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) {
        turn.counters.discards.add_of_kind(Discard::UnknownDestination, 1, looks_like_disco(payload));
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

/// Adds a frame whose last part is a packet to the outbox.
#[inline]
fn post<const N: usize>(
    (from, to, lane): (Route, Route, Lane),
    kind: u8,
    body: [&[u8]; N],
    turn: &mut Turn<'_>,
    pool: &mut Pool,
) {
    let parcel = turn.outbox.open(from, to, lane, frame_len(&body), pool);
    put_frame(&mut parcel.frames, kind, body);
    parcel.load += PacketCount::packet(body[N - 1]);
}
