use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use relayd_common::limits::wireguard::LINKS;
use relayd_common::offload::TRAIN_TAIL;
use relayd_common::{Moment, UdpPath};
use relayd_sessions::{Account, Protocol};
use relayd_wire::wireguard::{DATA_PREFIX_LEN, Message};

use super::sessions::{DataRoute, RouteKey};
use super::{Hub, HubDrop};
use crate::SWEEP;

/// Where a run of datagrams goes, unchanged.
#[derive(Clone, Copy, Debug)]
pub struct Delivery<'a> {
    pub to: &'a [UdpPath],
    /// The member who sent it. `None` for a handshake, whose sender is not known.
    pub sender: Option<usize>,
    route: Option<&'a DataRoute>,
}

impl<'a> Delivery<'a> {
    /// The sender's account. `None` for a handshake.
    #[inline]
    pub fn payer(&self) -> Option<&'a Arc<Account>> {
        self.route.map(|route| &route.payer)
    }

    /// Counts a run that is sent on: once for the sender's account, and once in each flow that it matches. A
    /// handshake counts nowhere.
    #[inline]
    pub fn record(&self, packets: u64, bytes: u64, now: Moment) {
        let Some(route) = self.route else { return };
        route.payer.count_relayed(Protocol::Hub, packets, bytes);
        for (activity, side) in &route.activities {
            activity.record(*side, packets, bytes, now);
        }
    }
}

/// One shard's view of the hub. It keeps its own copy of the routes in use, so that data takes no lock.
pub struct Router<'a> {
    hub: &'a Hub,
    epoch: u64,
    routes: HashMap<RouteKey, DataRoute>,
    handshake_to: Vec<UdpPath>,
    sweep_at: Moment,
}

impl<'a> Router<'a> {
    pub fn new(hub: &'a Hub) -> Self {
        Self { hub, epoch: 0, routes: HashMap::default(), handshake_to: Vec::new(), sweep_at: Moment::START }
    }

    /// Takes the first run off a train of datagrams that have `segment` bytes each, the last perhaps fewer.
    /// A run is one datagram, or several of data for the same index and their tail.
    #[inline]
    pub fn judge<'t>(
        &mut self,
        from: &UdpPath,
        train: &mut &'t [u8],
        segment: usize,
        now: Moment,
    ) -> (&'t [u8], Result<Delivery<'_>, HubDrop>) {
        let mut datagrams = train.chunks(segment.max(1));
        let first = datagrams.next().unwrap_or_default();
        let message = Message::parse(first);
        let mut length = first.len();
        if let Some(Message::Data { .. }) = message {
            let is_alike = |next: &&[u8]| {
                next.first_chunk::<DATA_PREFIX_LEN>() == first.first_chunk() || *next == TRAIN_TAIL
            };
            length += datagrams.take_while(is_alike).map(<[u8]>::len).sum::<usize>();
        }
        let run;
        (run, *train) = train.split_at(length);
        match message {
            Some(Message::Data { receiver }) => (run, self.data(from, receiver, now)),
            other => (run, self.handshake(*from, other, run, now)),
        }
    }

    #[inline]
    fn data(&mut self, from: &UdpPath, index: u32, now: Moment) -> Result<Delivery<'_>, HubDrop> {
        let epoch = self.hub.epoch.load(Ordering::Acquire);
        if epoch != self.epoch || now >= self.sweep_at {
            let is_current = std::mem::replace(&mut self.epoch, epoch) == epoch && self.routes.len() < LINKS;
            self.routes.retain(|_, route| is_current && now < route.expires);
            self.sweep_at = now + SWEEP;
        }
        let route = match self.routes.entry((from.remote, index)) {
            Entry::Occupied(cached) if now < cached.get().expires && cached.get().local == from.local => {
                cached.into_mut()
            }
            entry => {
                let route = self.hub.change(|state| state.route_data(*from, index, now));
                entry.insert_entry(route.ok_or(HubDrop::UnknownIndex)?).into_mut()
            }
        };
        Ok(Delivery { to: &route.to, sender: Some(route.sender), route: Some(route) })
    }

    #[cold]
    fn handshake(
        &mut self,
        from: UdpPath,
        message: Option<Message>,
        datagram: &[u8],
        now: Moment,
    ) -> Result<Delivery<'_>, HubDrop> {
        let hub = self.hub;
        let to = &mut self.handshake_to;
        to.clear();
        match message {
            Some(Message::Initiation { sender }) => hub.initiate(from, sender, datagram, now, to),
            Some(Message::Response { sender, receiver }) => {
                hub.respond(from, [receiver, sender], datagram, now, to)
            }
            Some(Message::CookieReply { receiver }) => {
                hub.state.lock().route_cookie(from.remote, receiver, now, to)
            }
            _ if datagram == TRAIN_TAIL => Err(HubDrop::TrainTail),
            _ => Err(HubDrop::Malformed),
        }?;
        Ok(Delivery { to, sender: None, route: None })
    }
}

#[cfg(test)]
mod fuzz {
    use std::net::SocketAddr;

    use super::*;

    /// Each five bytes are a datagram with a good MAC: who sends it and when, its type, two indices, and its member.
    #[test]
    fn handshakes_and_data() {
        let macs = [0, 1, 2].map(|member| crate::Mac1::of(&[member; 32]));
        relayd_fuzz::bytes(
            &[&[1, 0, 7, 0, 1, 2, 0, 8, 0, 0, 1, 1, 9, 8, 1, 2, 3, 9, 0, 0, 1, 3, 8, 0, 0]],
            |input| {
                let hub =
                    Hub::new([0, 1, 2].into_iter().map(|member| ([member; 32], usize::from(member / 2))));
                let mut router = Router::new(&hub);
                let mut now = Moment::START;
                let mut heard = Vec::new();
                for &[who, kind, first, second, member] in input.as_chunks().0 {
                    now = now + std::time::Duration::from_secs((who / 8).into());
                    let from = SocketAddr::from(([192, 0, 2, 1], u16::from(who % 8))).into();
                    let kind = kind % 4;
                    let words = [u32::from(kind) + 1, first.into(), second.into()];
                    let datagram =
                        macs[usize::from(member % 3)].imitate(&words, [148, 92, 64, 80][usize::from(kind)]);
                    heard.push(from);
                    if let (_, Ok(delivery)) = router.judge(&from, &mut &datagram[..], datagram.len(), now) {
                        assert!(delivery.to.iter().all(|to| heard.contains(to)));
                    }
                }
                assert!(
                    router
                        .judge(&SocketAddr::from(([192, 0, 2, 2], 1)).into(), &mut &*input, 64, now)
                        .1
                        .is_err()
                );
            },
        );
    }
}
