//! A seeded simulation of two meshed servers: logins, reloads, revocations, duplicates, lost links, slow readers
//! and expiry.
#![cfg(test)]

mod door;
mod server;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use relayd_common::Moment;
use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_derp::{Close, Discard};
use relayd_wire::derp::{HEADER_LEN, Header, kind, put_frame, split_key};
use relayd_wire::key::{DiscoKey, NodeKey, SecretKey};

use self::door::Door;
use self::server::{Role, Server};

const KEYS: u8 = 6;
const MOST_CLIENTS: usize = 10;

fn key(number: u8) -> NodeKey {
    NodeKey::from_bytes([number; 32])
}

#[derive(Clone, Copy)]
struct Client {
    server: usize,
    id: u32,
    key: u8,
}

struct Region {
    servers: [Server; 2],
    doors: [Door; 2],
    /// For each server that has dialled the other, the connection at its end and at the other's.
    links: [Option<[u32; 2]>; 2],
    clients: Vec<Client>,
    /// For each endpoint, by server and VNI, when it must be gone.
    deadlines: BTreeMap<(usize, u32), Moment>,
    relay_key: SecretKey,
    /// Each packet's sender, receiver and length, by the number that fills it.
    sent: Vec<(u8, u8, usize)>,
    delivered: BTreeSet<u32>,
    random: StdRng,
    now: Moment,
}

impl Region {
    fn new(seed: u64) -> Self {
        Self {
            servers: [Server::new(), Server::new()],
            doors: Default::default(),
            links: [None; 2],
            clients: Vec::new(),
            deadlines: BTreeMap::new(),
            relay_key: SecretKey::from_bytes([9; 32]),
            sent: Vec::new(),
            delivered: BTreeSet::new(),
            random: StdRng::seed_from_u64(seed),
            now: Moment::START,
        }
    }

    fn step(&mut self) {
        let server = self.random.random_range(0..2);
        let number = self.random.random_range(0..KEYS);
        let place = self.random.random_range(0..MOST_CLIENTS);
        match (self.random.random_range(0..100), self.clients.get(place).copied()) {
            (0..10, None) => {
                self.doors[server].knock(&self.servers[server].table, key(number), &mut self.random)
            }
            (0..3, Some(client)) => self.servers[client.server].close(self.clients.swap_remove(place).id),
            (10..45, Some(client)) => self.send(client, number),
            (45..60, Some(client)) => drop(self.receive(client)),
            (60..75, _) => self.servers[server].empty_inbox(self.now),
            (75..88, _) => drop(self.carry(server)),
            (88..90, _) => self.dial(server),
            (90, _) if number == 0 => self.cut(server),
            (91, Some(client)) => self.allocate(client, number),
            (92, _) if number == 0 => self.wait(Duration::from_secs(40)),
            (93, _) => self.check_routes(),
            (94..97, _) => {
                self.doors[server].change(&self.servers[server].table, key(number), &mut self.random)
            }
            (97, _) => self.check_admission(),
            _ => self.wait(Duration::from_millis(10)),
        }
        self.step_door(server);
        if number == 0 {
            self.close_marked();
        }
    }

    fn step_door(&mut self, server: usize) {
        let door = &mut self.doors[server];
        let shard = &mut self.servers[server];
        let Some((ticket, address)) = door.step(&shard.table, &mut self.random) else { return };
        let key = ticket.account().key.as_bytes()[0];
        match shard.arrive(ticket, address, self.now) {
            Ok(id) => self.clients.push(Client { server, id, key }),
            Err(Close::Revoked) => drop(door.met.insert("a login was revoked on its way")),
            Err(_) => drop(door.met.insert("a login was disconnected on its way")),
        }
    }

    /// A shard takes a while to close what is marked. Meanwhile the key must get no new endpoint.
    fn close_marked(&mut self) {
        let is_marked = |client: &Client| {
            self.servers[client.server].connection(client.id).close_request::<Close>().is_some()
        };
        let (marked, open): (Vec<Client>, _) = self.clients.iter().copied().partition(is_marked);
        self.clients = open;
        for Client { server, id, key } in marked {
            let account = &self.servers[server].connection(id).account;
            let has_another = self.clients.iter().any(|client| (client.server, client.key) == (server, key));
            assert!(self.links[server].is_some() || account.is_present() == has_another);
            self.servers[server].close(id);
        }
    }

    /// Once nothing is under way, whoever is connected is admitted from that address, and has the right tenant.
    fn check_admission(&mut self) {
        for server in 0..2 {
            while !self.doors[server].is_quiet() {
                self.step_door(server);
            }
        }
        self.close_marked();
        for client in &self.clients {
            self.doors[client.server].check(self.servers[client.server].connection(client.id));
        }
    }

    fn send(&mut self, from: Client, to: u8) {
        let number = self.sent.len() as u32;
        let words = self.random.random_range(1..4000);
        let mut frame = Vec::new();
        self.sent.push((from.key, to, 4 * words));
        put_frame(&mut frame, kind::SEND_PACKET, [key(to).as_bytes(), &number.to_be_bytes().repeat(words)]);
        self.servers[from.server].read(from.id, &frame, self.now);
    }

    /// Says whether anything came.
    fn receive(&mut self, client: Client) -> bool {
        let bytes = self.servers[client.server].write(client.id, self.now);
        let mut rest = &bytes[..];
        while let Some(header) = Header::peek(rest) {
            let body = &rest.split_off(..header.frame_len()).unwrap()[HEADER_LEN..];
            if let (kind::RECV_PACKET, Some((source, packet))) = (header.kind, split_key(body)) {
                let number = u32::from_be_bytes(*packet.first_chunk().unwrap());
                let (from, to, length) = self.sent[number as usize];
                assert_eq!((source, client.key), (key(from), to));
                assert!(packet == number.to_be_bytes().repeat(length / 4) && self.delivered.insert(number));
            }
        }
        assert!(rest.is_empty());
        !bytes.is_empty()
    }

    fn dial(&mut self, from: usize) {
        if self.links[from].is_none() {
            let near = self.servers[from].connect(key(101 - from as u8), Role::Uplink, self.now);
            let far = self.servers[1 - from].connect(key(100 + from as u8), Role::MeshPeer, self.now);
            self.servers[1 - from].read(far, &[kind::WATCH_CONNS, 0, 0, 0, 0], self.now);
            self.links[from] = Some([near, far]);
        }
    }

    fn cut(&mut self, from: usize) {
        if let Some([near, far]) = self.links[from].take() {
            self.servers[from].close(near);
            self.servers[1 - from].close(far);
        }
    }

    /// One write in each direction of a link. Says whether either had bytes.
    fn carry(&mut self, from: usize) -> bool {
        let Some([near, far]) = self.links[from] else { return false };
        let moved =
            [((from, near), (1 - from, far)), ((1 - from, far), (from, near))].map(|(writer, reader)| {
                let bytes = self.servers[writer.0].write(writer.1, self.now);
                self.servers[reader.0].read(reader.1, &bytes, self.now);
                !bytes.is_empty()
            });
        moved.contains(&true)
    }

    /// An even `peer` binds both sides.
    fn allocate(&mut self, client: Client, peer: u8) {
        let table = &self.servers[client.server].table;
        let keys = [client.key + 1, peer + 100].map(|byte| DiscoKey::from_bytes([byte; 32]));
        let owner = table.find(&key(client.key));
        let endpoint = table.endpoints.allocate(&self.relay_key, keys, owner, self.now).unwrap().endpoint;
        let binds = peer.is_multiple_of(2);
        for side in (0..2).filter(|_| binds) {
            endpoint.begin_handshake(side, 1);
            endpoint.finish_handshake(
                side,
                1,
                std::net::SocketAddr::from(([192, 0, 2, 1], 1)).into(),
                self.now,
                |_| true,
            );
        }
        let lifetime = if binds { STEADY_STATE_LIFETIME } else { BIND_LIFETIME };
        self.deadlines.insert((client.server, endpoint.vni), self.now + lifetime);
    }

    fn wait(&mut self, time: Duration) {
        self.now = self.now + time;
        self.deadlines.retain(|_, deadline| *deadline > self.now);
        let mut alive = Vec::new();
        for (place, server) in self.servers.iter().enumerate() {
            while server.table.endpoints.expire_one(self.now).is_some() {}
            alive.extend(server.table.endpoints.all().iter().map(|endpoint| (place, endpoint.vni)));
        }
        assert!(alive.iter().eq(self.deadlines.keys()));
    }

    /// Once the links are quiet, each table has a route to exactly the keys that it can reach.
    fn check_routes(&mut self) {
        while self.carry(0) | self.carry(1) {}
        for (place, number) in (0..2).flat_map(|place| (0..KEYS).map(move |number| (place, number))) {
            let is_at =
                |server| self.clients.iter().any(|client| (client.server, client.key) == (server, number));
            let over_link = is_at(1 - place) && self.links[place].is_some();
            let route = self.servers[place].table.find(&key(number)).and_then(|account| account.route());
            assert_eq!(
                route.map(|route| route.is_uplink()),
                (is_at(place) || over_link).then_some(!is_at(place))
            );
        }
    }

    fn end(&mut self) {
        self.check_admission();
        for Client { server, id, .. } in std::mem::take(&mut self.clients) {
            self.servers[server].close(id);
        }
        (0..2).for_each(|from| self.cut(from));
        self.servers.iter_mut().for_each(|server| server.empty_inbox(self.now));
        self.wait(STEADY_STATE_LIFETIME);
    }
}

#[test]
fn the_tables_agree_the_removed_stay_out_and_every_packet_is_delivered_or_counted() {
    let reasons = [Discard::UnknownDestination, Discard::ReceiverGone, Discard::Stale, Discard::MemoryBudget];
    let mut met = BTreeSet::new();
    let mut races = BTreeSet::<&str>::new();
    for seed in 0..40 {
        println!("seed {seed}");
        let mut region = Region::new(seed);
        (0..3000).for_each(|_| region.step());
        region.end();
        races.extend(region.doors.iter().flat_map(|door| &door.met));
        let dropped: u64 = region.servers.iter().map(Server::dropped_packets).sum();
        assert_eq!(region.sent.len() as u64, region.delivered.len() as u64 + dropped);
        for Server { table, counters, .. } in &region.servers {
            assert!(table.accounts().is_empty() && counters.forwarded_in.get() > 0);
            met.extend((0..reasons.len()).filter(|&place| counters.discards.get(reasons[place]) > 0));
        }
    }
    assert_eq!(met.len(), reasons.len(), "the simulation no longer provokes every kind of drop");
    assert_eq!(races.len(), 6, "the simulation no longer provokes every race, only {races:?}");
}
