use std::sync::Arc;

use relayd_common::limits::derp::{DISCO_PACKET_BYTES, DISCO_RATE, NOT_HERE_RATE};
use relayd_common::{Bucket, Moment, Pool};
use relayd_sessions::{Connection, Destinations, Table};
use relayd_wire::derp::{Gone, PING_LEN, frame_len, kind, put_frame, split_key};
use relayd_wire::disco::looks_like_disco;

use crate::{Close, Counters, Decoder, Discard, Lane, Load, Outbox};

/// What a shard lends a sender while it handles one read.
pub struct Turn<'a> {
    pub table: &'a Table,
    pub counters: &'a Counters,
    pub outbox: &'a mut Outbox,
    pub now: Moment,
}

/// The half of a logged-in connection that reads: it turns the client's frames into parcels.
pub struct Sender {
    decoder: Decoder,
    router: Router,
}

struct Router {
    connection: Arc<Connection>,
    destinations: Destinations,
    received: Load,
    disco: Bucket,
    not_here: Bucket,
}

impl Sender {
    pub fn new(connection: Arc<Connection>) -> Self {
        let (destinations, received, disco, not_here) = Default::default();
        Self {
            decoder: Decoder::default(),
            router: Router { connection, destinations, received, disco, not_here },
        }
    }

    /// Handles the next bytes of the stream. The frames before a bad one are still delivered.
    #[inline]
    pub fn feed(&mut self, bytes: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) -> Result<(), Close> {
        let router = &mut self.router;
        router.connection.account.note_speaker(router.connection.route);
        self.decoder.feed(bytes, pool, |kind, body, pool| router.handle(kind, body, turn, pool))
    }

    /// Counts the turn's packets, once for all of them.
    #[inline]
    pub fn end_turn(&mut self, counters: &Counters) {
        let Load { packets, bytes } = std::mem::take(&mut self.router.received);
        self.router.connection.received.add(packets.into(), bytes.into());
        counters.received.add(packets.into(), bytes.into());
    }
}

impl Router {
    #[inline]
    fn handle(&mut self, kind: u8, body: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) -> Result<(), Close> {
        match kind {
            kind::SEND_PACKET => self.send_packet(body, turn, pool)?,
            kind::PING => {
                let token = body.get(..PING_LEN).ok_or(Close::MalformedFrame)?;
                turn.outbox.control(self.connection.route, kind::PONG, [token], pool);
            }
            kind::NOTE_PREFERRED => match (body != [0], self.connection.set_home(body != [0])) {
                (true, false) => turn.counters.homes_gained.add(1),
                (false, true) => turn.counters.homes_lost.add(1),
                _ => {}
            },
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn send_packet(&mut self, body: &[u8], turn: &mut Turn<'_>, pool: &mut Pool) -> Result<(), Close> {
        let (destination, payload) = split_key(body).ok_or(Close::MalformedFrame)?;
        let (from, source) = (self.connection.route, &*self.connection.account);
        let is_disco = looks_like_disco(payload);
        self.received += Load::packet(payload);

        let Some(to) = self.destinations.route(&destination, turn.table, source) else {
            turn.counters.discards.add(Discard::UnknownDestination, 1);
            if is_disco && self.not_here.take(NOT_HERE_RATE, turn.now) {
                turn.outbox.control(
                    from,
                    kind::PEER_GONE,
                    [destination.as_bytes(), &[Gone::NotHere as u8]],
                    pool,
                );
            }
            return Ok(());
        };
        // Anyone can fake the disco prefix, so it buys only a little priority.
        let overtakes =
            is_disco && payload.len() <= DISCO_PACKET_BYTES && self.disco.take(DISCO_RATE, turn.now);
        let lane = if overtakes { Lane::Disco } else { Lane::Data };
        let body = [source.key.as_bytes(), payload];
        let parcel = turn.outbox.open(from, to, lane, frame_len(&body), pool);
        put_frame(&mut parcel.frames, kind::RECV_PACKET, body);
        parcel.load += Load::packet(payload);
        Ok(())
    }
}
