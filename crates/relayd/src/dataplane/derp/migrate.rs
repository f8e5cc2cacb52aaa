//! Moves a live connection to another shard, without losing or reordering a byte.
//!
//! 1. Its task stops between two reads, with no write under way and none of its parcels waiting.
//! 2. Its place is marked, so parcels for it now wait with their senders, as for a full inbox.
//! 3. Every other shard takes a turn, and then this one works off its inbox. All older parcels are now in its queue.
//! 4. It travels through the new shard's inbox, behind the parcels that it sent there.
//! 5. That shard publishes the new place, and the senders go on.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_common::Moment;
use relayd_common::limits::wakeups::MOVE_WINDOW;
use relayd_derp::Move;
use tokio::sync::OwnedSemaphorePermit;

use super::conn::Conn;
use super::mailbox::Message;
use super::shard::Shard;

/// A move that has been decided.
pub(super) struct Departure {
    plan: Move,
    socket: socket2::Socket,
    /// One move at a time, or the two of a pair could swap shards.
    turn: OwnedSemaphorePermit,
}

impl Conn {
    /// Call it between two reads, when its window is due.
    #[cold]
    pub(super) fn consider_moving(&self, shard: &Shard, now: Moment) -> Option<Departure> {
        let derp = &shard.derp;
        let connection = &self.connection;
        let mut affinity = self.affinity.borrow_mut();
        let loads: Vec<_> = derp.shards.iter().map(|handle| handle.load.load(Relaxed)).collect();
        let plan = affinity.judge(shard.index, connection.sent.packets.get(), &loads, now)?;
        if connection.is_mesh() || connection.flags.internal || self.writing.get().is_some() {
            return None;
        }
        // Votes from before a move may be for the shard that its peer has just left.
        let last_move = Moment::from_micros(derp.last_move_micros.load(Relaxed));
        let is_outdated =
            self.connection.last_peer().is_some_and(|peer| derp.places.shard_of(peer) != Some(plan.to));
        if is_outdated && now.since(last_move) < 2 * MOVE_WINDOW {
            return None;
        }
        let turn = derp.moving.clone().try_acquire_owned().ok()?;
        let socket = self.stream.prepare_move()?;
        if self.claim.get().is_none() {
            let _ = self.claim.set(derp.places.claim(connection.route)?);
        }
        affinity.note_moved(now);
        derp.last_move_micros.store(now.as_micros(), Relaxed);
        Some(Departure { plan, socket, turn })
    }
}

impl Shard {
    /// Returns the connection if it stays after all.
    pub(super) async fn send_away(&self, conn: Rc<Conn>, departure: Departure) -> Option<Rc<Conn>> {
        let Departure { plan: Move { to, load }, socket, turn } = departure;
        let derp = &self.derp;
        let slot = derp.places.of(conn.connection.route).slot;
        conn.claim.get().inspect(|claim| claim.set_moving());
        for other in (0..derp.shards.len()).filter(|&other| other != self.index).chain([self.index]) {
            derp.shards[other].ping().await;
        }
        let permit = derp.shards[to].inbox.reserve().await.ok();
        // A shard that has stopped would drop it uncounted.
        let Some(permit) = permit.filter(|_| !derp.core.stopping.is_cancelled() && !conn.is_closing()) else {
            conn.claim.get().inspect(|claim| claim.settle(self.index, slot));
            return Some(conn);
        };
        self.conns.borrow_mut().remove(slot);
        self.conns_changed.notify_waiters();
        // Nothing else holds it across an await.
        let migrant = Rc::into_inner(conn)?.depart(socket, self, turn);
        permit.send(Message::Migrant(Box::new(migrant)));

        let [from, to] = [self.handle(), &derp.shards[to]];
        from.assigned.fetch_sub(1, Relaxed);
        to.assigned.fetch_add(1, Relaxed);
        from.load.store(from.load.load(Relaxed).saturating_sub(load), Relaxed);
        to.load.fetch_add(load, Relaxed);
        self.counters().moves.add(1);
        None
    }
}
