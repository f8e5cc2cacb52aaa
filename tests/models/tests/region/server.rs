//! One server: the real table, senders and queues, joined as a shard joins them but with no socket.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::{Moment, Pool, Reason};
use relayd_derp::{
    Close, Command, Counters, Discard, Outbox, Parcel, QueueMemory, SendQueue, Sender, Turn, Watcher,
};
use relayd_sessions::{Connection, ConnectionFlags, Route, Table, Ticket};
use relayd_wire::key::NodeKey;

/// So small that the budget is often spent.
const QUEUE_BUDGET: usize = 100_000;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Client,
    MeshPeer,
    Uplink,
}

struct Session {
    connection: Arc<Connection>,
    sender: Sender,
    queue: SendQueue,
    watcher: Option<Watcher>,
}

/// Connections are known by their generation. Slots are used again, as on a shard.
pub struct Server {
    pub table: Table,
    pub counters: Counters,
    sessions: BTreeMap<u32, Session>,
    /// Parcels between shards, which may outlast their receiver.
    inbox: Outbox,
    memory: QueueMemory,
    generation: u32,
}

impl Server {
    pub fn new() -> Self {
        Self {
            table: Table::default(),
            counters: Counters::default(),
            sessions: BTreeMap::new(),
            inbox: Outbox::default(),
            memory: QueueMemory::new(Pool::default(), QUEUE_BUDGET),
            generation: 0,
        }
    }

    /// Connects another server.
    pub fn connect(&mut self, key: NodeKey, role: Role, now: Moment) -> u32 {
        let connection = self.new_connection(key, role, ([192, 0, 2, 1], 1).into(), now);
        self.adopt(connection)
    }

    pub fn arrive(&mut self, ticket: Ticket, address: SocketAddr, now: Moment) -> Result<u32, Close> {
        let connection = self.new_connection(ticket.account().key, Role::Client, address, now);
        ticket.redeem(&connection).map(|()| self.adopt(connection))
    }

    pub fn connection(&self, id: u32) -> &Connection {
        &self.sessions[&id].connection
    }

    fn new_connection(
        &mut self,
        key: NodeKey,
        role: Role,
        address: SocketAddr,
        now: Moment,
    ) -> Arc<Connection> {
        self.generation += 1;
        let is_free =
            |slot: &usize| self.sessions.values().all(|session| session.connection.route.slot() != *slot);
        let route = Route::new(0, (0..Route::SLOTS).find(is_free).unwrap(), self.generation);
        let route = if role == Role::Uplink { route.as_uplink() } else { route };
        let flags = ConnectionFlags { mesh_peer: role == Role::MeshPeer, ..ConnectionFlags::default() };
        Connection::with(flags, self.table.account(key, None), route, address, now)
    }

    fn adopt(&mut self, connection: Arc<Connection>) -> u32 {
        if !connection.route.is_uplink() {
            assert!(connection.account.join(connection.clone()).is_none());
            self.note_presence(connection.account.key);
        }
        let sender = Sender::new(connection.clone());
        self.sessions.insert(
            self.generation,
            Session { connection, sender, queue: SendQueue::default(), watcher: None },
        );
        self.generation
    }

    pub fn close(&mut self, id: u32) {
        let mut session = self.sessions.remove(&id).unwrap();
        session.sender.leave(&self.table, &mut self.inbox);
        session.queue.abandon(&mut self.memory, &self.counters.discards);
        self.note_presence(session.connection.account.key);
    }

    fn note_presence(&self, key: NodeKey) {
        for watcher in self.sessions.values().filter_map(|session| session.watcher.as_ref()) {
            watcher.mark(key);
        }
    }

    pub fn read(&mut self, id: u32, bytes: &[u8], now: Moment) {
        let session = self.sessions.get_mut(&id).unwrap();
        let mut turn = Turn { table: &self.table, counters: &self.counters, outbox: &mut self.inbox, now };
        session.sender.feed(bytes, &mut turn, &mut self.memory.pool).unwrap();
        session.sender.end_turn(&self.counters);
        if self.inbox.commands.drain(..).any(|command| command == Command::Watch) {
            let watcher = session.watcher.insert(Watcher::default());
            for (present, _) in self.table.connections() {
                watcher.mark(present.account.key);
            }
        }
    }

    pub fn empty_inbox(&mut self, now: Moment) {
        for parcel in self.inbox.parcels.drain(..) {
            match self.sessions.get_mut(&parcel.to.generation()) {
                Some(session) => {
                    session.queue.push(parcel, &mut self.memory, &self.counters.discards, now);
                }
                None => self.counters.discards.add(Discard::ReceiverGone, parcel.load, false),
            }
            if self.memory.is_overdrawn() {
                let mut queues: Vec<_> =
                    self.sessions.values_mut().map(|session| &mut session.queue).collect();
                self.memory.shed(&mut queues, &self.counters.discards, now);
            }
        }
    }

    pub fn write(&mut self, id: u32, now: Moment) -> Vec<u8> {
        let session = self.sessions.get_mut(&id).unwrap();
        let mut batch = Vec::new();
        if let Some(watcher) = &session.watcher {
            let news = Parcel::control(session.connection.route, watcher.next_frames(&self.table));
            session.queue.push(news, &mut self.memory, &self.counters.discards, now);
        }
        session.queue.take(&mut batch, &mut self.memory, &self.counters.discards, now);
        batch.concat()
    }

    pub fn dropped_packets(&self) -> u64 {
        let of_packets = Discard::ALL.iter().filter(|&&reason| reason != Discard::ControlLaneFull);
        of_packets.map(|&reason| self.counters.discards.get(reason)).sum()
    }
}
