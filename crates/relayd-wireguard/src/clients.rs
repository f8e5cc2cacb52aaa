//! The clients of one forwarded port on one shard.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::Duration;

use foldhash::HashMap;
use relayd_common::limits::wireguard::{CLIENT_IDLE, CLIENTS, CLIENTS_PER_IP, UNANSWERED_IDLE};
use relayd_common::{Moment, network};

/// Clients that the target has never answered.
const UNANSWERED: usize = 256;
/// Those of them from one IP address.
const UNANSWERED_PER_IP: usize = 32;
/// How long such a client keeps its place when a newcomer wants it: enough for an answer to arrive.
const UNANSWERED_GRACE: Duration = Duration::from_millis(500);
/// How long a handshake waits before it counts as unanswered. WireGuard retries after 5 s.
pub const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(4);

relayd_common::reasons! {
    /// Why a forwarded port dropped a datagram.
    pub enum ForwardDrop {
        /// From a new address, and not WireGuard.
        Malformed = "malformed",
        TargetUnresolved = "target_unresolved",
        /// The pool of clients that have had no answer was full of newcomers.
        TooManyUnanswered = "too_many_unanswered",
        /// No room, or no socket, for another client.
        TooManyClients = "too_many_clients",
        /// It reached a client's upstream socket, but not from the target.
        WrongSource = "wrong_source",
    }
}

struct Client<S> {
    session: S,
    last_seen: Moment,
    answered: bool,
    waiting_since: Option<Moment>,
}

/// Keeps a session `S` for each client, and drops it when the client is idle or loses its place.
///
/// Anyone can open a session, but only the target's answer takes it out of a small pool. So junk competes only
/// with newcomers.
pub struct Clients<S> {
    all: HashMap<SocketAddr, Client<S>>,
    /// The oldest first.
    unanswered: VecDeque<(SocketAddr, Moment)>,
    /// The number of answered clients in each network.
    answered: HashMap<u64, usize>,
    room: usize,
}

impl<S> Clients<S> {
    /// `sockets` is its share of the process's descriptors.
    pub fn new(sockets: usize) -> Self {
        Self {
            all: HashMap::default(),
            unanswered: VecDeque::new(),
            answered: HashMap::default(),
            room: sockets.min(CLIENTS),
        }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn sessions(&self) -> impl Iterator<Item = &S> {
        self.all.values().map(|client| &client.session)
    }

    /// The session of a client that has sent something, and whether the target has left it waiting too long.
    #[inline]
    pub fn hear(&mut self, address: &SocketAddr, expects_answer: bool, now: Moment) -> Option<(&S, bool)> {
        let client = self.all.get_mut(address)?;
        client.last_seen = now;
        let is_overdue =
            expects_answer && now.since(*client.waiting_since.get_or_insert(now)) > HANDSHAKE_PATIENCE;
        Some((&client.session, is_overdue))
    }

    /// Records that the target answered a client. True the first time, which is when its flow opens.
    #[inline]
    pub fn note_answer(&mut self, address: &SocketAddr, now: Moment) -> bool {
        let Some(client) = self.all.get_mut(address) else { return false };
        client.last_seen = now;
        client.waiting_since = None;
        let is_first = !std::mem::replace(&mut client.answered, true);
        if is_first {
            self.unanswered.retain(|(waiting, _)| waiting != address);
            *self.answered.entry(network(address)).or_default() += 1;
        }
        is_first
    }

    /// Adds a client that has no session yet. `open` is called only if there is room.
    pub fn admit(
        &mut self,
        address: SocketAddr,
        now: Moment,
        open: impl FnOnce() -> Option<S>,
    ) -> Result<(), ForwardDrop> {
        if self.answered.get(&network(&address)).is_some_and(|&count| count >= CLIENTS_PER_IP) {
            return Err(ForwardDrop::TooManyClients);
        }
        let is_neighbour = |(waiting, _): &(SocketAddr, Moment)| network(waiting) == network(&address);
        let rival = match self.unanswered.iter().filter(|waiting| is_neighbour(waiting)).count() {
            UNANSWERED_PER_IP.. => self.unanswered.iter().position(is_neighbour),
            _ => (self.unanswered.len() >= UNANSWERED).then_some(0),
        };
        if let Some(place) = rival {
            let (evicted, since) = self.unanswered[place];
            if now.since(since) < UNANSWERED_GRACE {
                return Err(ForwardDrop::TooManyUnanswered);
            }
            self.unanswered.remove(place);
            self.all.remove(&evicted);
        }
        let session = (self.all.len() < self.room).then(open).flatten().ok_or(ForwardDrop::TooManyClients)?;
        self.all.insert(address, Client { session, last_seen: now, answered: false, waiting_since: None });
        self.unanswered.push_back((address, now));
        Ok(())
    }

    /// Adds a client that the target has answered before, if there is room.
    pub fn adopt(
        &mut self,
        address: SocketAddr,
        last_seen: Moment,
        open: impl FnOnce() -> Option<S>,
    ) -> bool {
        let Some(session) = (self.all.len() < self.room).then(open).flatten() else { return false };
        self.all.insert(address, Client { session, last_seen, answered: true, waiting_since: None });
        *self.answered.entry(network(&address)).or_default() += 1;
        true
    }

    /// Its place in the counts goes at the next sweep.
    pub fn remove(&mut self, address: &SocketAddr) {
        self.all.remove(address);
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.room);
    }

    /// Drops idle clients. `last_seen` tells of traffic that did not pass through here, and the later time counts.
    pub fn expire(&mut self, now: Moment, last_seen: impl Fn(&S) -> Moment) {
        self.all.retain(|_, client| {
            now.since(client.last_seen.max(last_seen(&client.session)))
                < if client.answered { CLIENT_IDLE } else { UNANSWERED_IDLE }
        });
        self.unanswered.retain(|(address, _)| self.all.contains_key(address));
        self.answered.clear();
        for (address, _) in self.all.iter().filter(|(_, client)| client.answered) {
            *self.answered.entry(network(address)).or_default() += 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn at(millis: u64) -> Moment {
        Moment::START + Duration::from_millis(millis)
    }

    #[test]
    fn junk_crowds_out_neither_an_answered_client_nor_a_newcomer_from_elsewhere() {
        let mut clients = Clients::new(CLIENTS);
        let real = SocketAddr::from(([10, 0, 0, 1], 1));
        clients.admit(real, at(0), || Some(())).unwrap();
        clients.note_answer(&real, at(1));
        for port in 0..5000 {
            let _ = clients.admit(([10, 0, 0, 2], port).into(), at(port.into()), || Some(()));
        }
        assert_eq!(clients.count(), 1 + UNANSWERED_PER_IP);
        assert_eq!(clients.admit(([10, 0, 0, 3], 1).into(), at(5000), || Some(())), Ok(()));
        for host in 0..50_000u32 {
            let _ =
                clients.admit((std::net::Ipv4Addr::from(host), 9).into(), at(5000 + u64::from(host)), || {
                    Some(())
                });
        }
        assert_eq!(clients.count(), 1 + UNANSWERED);
        clients.expire(at(55_000) + UNANSWERED_IDLE, |()| Moment::START);
        assert!(clients.count() == 1 && clients.hear(&real, false, at(90_000)).is_some());
        clients.expire(at(90_000) + CLIENT_IDLE, |()| Moment::START);
        assert_eq!(clients.count(), 0);
    }

    #[test]
    fn one_network_cannot_take_every_socket() {
        let mut clients = Clients::new(CLIENTS);
        let admitted = (0..5000)
            .map(|host| SocketAddr::from(([0x2001, 0xdb8, 0, 0, 0, 0, 0, host], 1)))
            .filter(|address| {
                clients
                    .admit(*address, at(0), || Some(()))
                    .inspect(|()| _ = clients.note_answer(address, at(0)))
                    .is_ok()
            });
        assert_eq!(admitted.count(), CLIENTS_PER_IP);
    }

    #[test]
    fn a_retried_handshake_is_overdue_unless_it_was_answered() {
        let mut clients = Clients::new(CLIENTS);
        let address = SocketAddr::from(([10, 0, 0, 1], 1));
        clients.admit(address, at(0), || Some(())).unwrap();
        let overdue = |clients: &mut Clients<()>, handshake, millis| {
            clients.hear(&address, handshake, at(millis)).unwrap().1
        };
        assert!(
            !overdue(&mut clients, true, 0)
                && !overdue(&mut clients, false, 4500)
                && overdue(&mut clients, true, 5000)
        );
        clients.note_answer(&address, at(5001));
        assert!(!overdue(&mut clients, true, 120_000));
    }
}
