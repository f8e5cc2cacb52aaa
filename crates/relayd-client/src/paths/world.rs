//! Two clients, each with a home server, on a virtual clock. The peer relay's logic is the real one.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::udp::{BIND_LIFETIME, STEADY_STATE_LIFETIME};
use relayd_peer::{Binder, Forwarder, Verdict};
use relayd_sessions::Endpoints;
use relayd_wire::allocation::{Request, Response, UNASKED};
use relayd_wire::disco;
use relayd_wire::key::{NodeKey, SecretKey};

use super::{Output, Paths, Route, Transport};
use crate::Path;
use crate::shared::TICK;

pub struct Server {
    key: SecretKey,
    binder: Binder,
    pub endpoints: Endpoints,
    address: SocketAddr,
}

impl Server {
    pub fn new(port: u16) -> Self {
        let address = ([192, 0, 2, 1], port).into();
        Self {
            key: SecretKey::generate(),
            binder: Binder::generate(),
            endpoints: Endpoints::default(),
            address,
        }
    }
}

pub struct Host {
    pub paths: Paths,
    pub secret: SecretKey,
    pub home: usize,
    pub address: SocketAddr,
    pub may_allocate: bool,
    /// The largest UDP datagram that leaves it, and that reaches it.
    pub largest: [usize; 2],
    pub received: Vec<(Path, Vec<u8>)>,
}

enum Flight {
    Derp { from: NodeKey, to: usize, packet: Vec<u8> },
    Udp { from: SocketAddr, to: SocketAddr, datagram: Vec<u8> },
}

pub struct World {
    pub now: Moment,
    /// Of each hop.
    pub delay: Duration,
    pub hosts: [Host; 2],
    pub servers: [Server; 2],
    flights: VecDeque<(Moment, Flight)>,
    /// All that the hosts have sent.
    pub packets: usize,
}

impl World {
    pub fn new(homes: [usize; 2]) -> Self {
        let hosts = [0, 1].map(|side: usize| {
            let secret = SecretKey::from_bytes([side as u8 + 1; 32]);
            Host {
                paths: Paths::new(secret.clone(), Transport::Steered, 1),
                secret,
                home: homes[side],
                address: ([198, 51, 100, side as u8], 1).into(),
                may_allocate: true,
                largest: [usize::MAX; 2],
                received: Vec::new(),
            }
        });
        let (servers, flights) = ([1, 2].map(Server::new), VecDeque::new());
        let mut world =
            Self { now: Moment::START, delay: Duration::ZERO, hosts, servers, flights, packets: 0 };
        for side in 0..2 {
            world.log_in(side);
        }
        world
    }

    pub fn key(&self, side: usize) -> NodeKey {
        self.hosts[side].secret.node_key()
    }

    pub fn log_in(&mut self, side: usize) {
        let key = &self.servers[self.hosts[side].home].key;
        self.hosts[side].paths.logged_in(0, key.node_key(), Some(key.disco_key()), self.now);
    }

    pub fn paths(&self) -> [Path; 2] {
        [0, 1].map(|side| self.hosts[side].paths.status(&self.key(1 - side), self.now).path)
    }

    pub fn send(&mut self, side: usize, payload: &[u8]) {
        let to = self.key(1 - side);
        let output = match self.hosts[side].paths.route(to, payload.len(), self.now) {
            Route { udp: Some(addr), .. } => {
                Output::Udp(addr.address, [&addr.header()[..], payload].concat())
            }
            Route { relays, .. } => Output::Derp(relays, to, payload.to_vec()),
        };
        self.emit(side, output);
    }

    /// The way by which a payload arrives, if it does so at once.
    pub fn pass(&mut self, side: usize, payload: &[u8]) -> Option<Path> {
        self.settle();
        self.hosts[1 - side].received.clear();
        self.send(side, payload);
        self.settle();
        self.hosts[1 - side].received.pop().filter(|(_, arrived)| arrived == payload).map(|(path, _)| path)
    }

    /// Lets time pass, in which `talkers` keep sending.
    pub fn run(&mut self, length: Duration, talkers: &[usize]) {
        let end = self.now + length;
        while self.now < end {
            self.now = self.now + TICK;
            for &side in talkers.iter() {
                self.send(side, b"talk");
            }
            for host in &mut self.hosts {
                host.paths.tick(self.now);
            }
            for server in &self.servers {
                while server.endpoints.expire_one(self.now).is_some() {}
            }
            self.settle();
        }
    }

    fn settle(&mut self) {
        loop {
            for side in 0..2 {
                for output in self.hosts[side].paths.take_output() {
                    self.emit(side, output);
                }
            }
            let now = self.now;
            let Some((_, flight)) = self.flights.pop_front_if(|(due, _)| *due <= now) else { return };
            match flight {
                Flight::Derp { from, to, packet } => {
                    if self.hosts[to].paths.on_derp(0, from, &packet, now) {
                        self.hosts[to].received.push((Path::Derp, packet));
                    }
                }
                Flight::Udp { from, to, datagram } => self.land(from, to, datagram),
            }
        }
    }

    fn fly(&mut self, flight: Flight) {
        self.flights.push_back((self.now + self.delay, flight));
    }

    fn emit(&mut self, side: usize, output: Output) {
        self.packets += 1;
        let host = &self.hosts[side];
        match output {
            Output::Derp(_, to, packet) if to == self.key(1 - side) => {
                self.fly(Flight::Derp { from: self.key(side), to: 1 - side, packet });
            }
            Output::Derp(_, _, packet) if host.may_allocate => self.allocate(side, &packet),
            Output::Udp(to, datagram) if datagram.len() <= host.largest[0] => {
                self.fly(Flight::Udp { from: host.address, to, datagram });
            }
            _ => {}
        }
    }

    fn land(&mut self, from: SocketAddr, to: SocketAddr, datagram: Vec<u8>) {
        if let Some(server) = self.servers.iter().find(|server| server.address == to) {
            let mut forwarder = Forwarder::new(&server.endpoints, &server.binder);
            let (_, verdict) = forwarder.judge(&from.into(), &mut &datagram[..], datagram.len(), self.now);
            forwarder.settle(self.now);
            match verdict {
                Verdict::Bridge { .. } => unreachable!("this relay has no bridge"),
                Verdict::Forward(path) => self.fly(Flight::Udp { from: to, to: path.remote, datagram }),
                Verdict::Reply(datagram) => self.fly(Flight::Udp { from: to, to: from, datagram }),
                Verdict::Bound { .. } | Verdict::Drop(_) => {}
            }
        } else if let Some(host) = self.hosts.iter_mut().find(|host| host.address == to)
            && datagram.len() <= host.largest[1]
            && let Some((_, payload)) = host.paths.on_udp(from, &datagram, self.now)
        {
            host.received.push((Path::Udp, payload.to_vec()));
        }
    }

    fn allocate(&mut self, side: usize, packet: &[u8]) {
        let server = &self.servers[self.hosts[side].home];
        let (key, (sender, sealed)) = (server.key.clone(), disco::split(packet).unwrap());
        let request = Request::parse(&key.shared_with(sender.as_bytes()).open(sealed).unwrap()).unwrap();
        let endpoint = server.endpoints.allocate(server.binder.key(), request.clients, None, self.now);
        let endpoint = endpoint.unwrap().endpoint;
        let mut response = Response {
            generation: request.generation,
            server: server.binder.key().disco_key(),
            clients: endpoint.keys,
            lamport_id: endpoint.lamport_id,
            vni: endpoint.vni,
            bind_lifetime: BIND_LIFETIME,
            steady_state_lifetime: STEADY_STATE_LIFETIME,
            addresses: vec![([203, 0, 113, 1], 1).into(), server.address],
        };
        for (to, disco_key) in [side, 1 - side].into_iter().zip(request.clients) {
            if self.hosts[to].home == self.hosts[side].home {
                let (shared, mut packet) = (key.shared_with(disco_key.as_bytes()), Vec::new());
                disco::seal(&key.disco_key(), &shared, &response.to_bytes(), &mut packet);
                self.fly(Flight::Derp { from: key.node_key(), to, packet });
            }
            response.generation = UNASKED;
        }
    }
}
