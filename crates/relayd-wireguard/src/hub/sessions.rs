//! The sessions that handshakes have linked, and their flows.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use relayd_common::limits::wireguard::{LINK_LIFETIME, LINKS};
use relayd_common::{Moment, UdpPath};
use relayd_sessions::{Account, Activity, Flow, FlowKind, Flows, Leg, Match, OpenFlow};
use relayd_wire::key::NodeKey;

/// Sessions that may share an index at one address. Each gets a copy of the other's packets and ignores it.
pub(super) const COLLISIONS: usize = 4;

/// What data is routed by: its source address and its receiver index.
pub(super) type RouteKey = (SocketAddr, u32);

/// One direction of a session: where the data goes that one address sends to one index.
pub(super) struct HalfSession {
    pub to: UdpPath,
    pub sender: usize,
    pub receiver: usize,
    pub expires: Moment,
    pub stage: Stage,
}

pub(super) enum Stage {
    /// The initiator's first data will confirm it, and add the half that leads back.
    Unconfirmed { initiator_index: u32 },
    /// Side 0 is the initiator.
    Confirmed { session: u64, side: usize, activity: Arc<Activity> },
}

impl HalfSession {
    fn session(&self) -> Option<u64> {
        match self.stage {
            Stage::Unconfirmed { .. } => None,
            Stage::Confirmed { session, .. } => Some(session),
        }
    }
}

/// A shard's copy of the halves under one key: one, or several if their indices collide.
#[derive(Debug)]
pub(super) struct DataRoute {
    pub to: Vec<UdpPath>,
    /// The relay's address that the sender used.
    pub local: Option<IpAddr>,
    pub sender: usize,
    pub payer: Arc<Account>,
    /// Each session's counters, and the sender's side in it.
    pub activities: Vec<(Arc<Activity>, usize)>,
    pub expires: Moment,
}

/// A session that has both of its halves.
struct Published {
    keys: [RouteKey; 2],
    flow: OpenFlow,
}

pub(super) struct Sessions {
    /// Set when a half changes, or joins or replaces another under the same key.
    pub collided: bool,
    /// Sessions that the memory budget allows.
    pub room: usize,
    /// Strangers choose the keys, so this keeps the standard library's secretly seeded hash.
    halves: HashMap<RouteKey, Vec<HalfSession>>,
    published: BTreeMap<u64, Published>,
    /// Each published session under both of its indices. The sweep removes those that have ended.
    by_index: BTreeSet<(u32, u64)>,
    last_session: u64,
    /// Each member's public key and payer.
    members: Vec<(NodeKey, Arc<Account>)>,
    flows: Flows,
    socket: SocketAddr,
}

impl Sessions {
    pub fn new() -> Self {
        Self {
            collided: false,
            room: usize::MAX,
            halves: HashMap::new(),
            published: BTreeMap::new(),
            by_index: BTreeSet::new(),
            last_session: 0,
            members: Vec::new(),
            flows: Flows::default(),
            socket: ([0; 4], 0).into(),
        }
    }

    pub fn publish_to(&mut self, flows: Flows, socket: SocketAddr, accounts: Vec<Arc<Account>>) {
        self.flows = flows;
        self.socket = socket;
        for ((_, payer), account) in self.members.iter_mut().zip(accounts) {
            *payer = account;
        }
    }

    /// `number` is that of a member that has gone, or the next.
    pub fn set_member(&mut self, number: usize, key: NodeKey, payer: Arc<Account>) {
        match self.members.get_mut(number) {
            Some(member) => *member = (key, payer),
            None => self.members.push((key, payer)),
        }
    }

    /// The members that send to `index` in a running session.
    pub fn senders_to(&self, index: u32, now: Moment) -> impl Iterator<Item = usize> {
        let sessions = self.by_index.range((index, 0)..=(index, u64::MAX)).take(COLLISIONS);
        sessions.filter_map(move |&(_, session)| {
            let key = self.published.get(&session)?.keys.into_iter().find(|key| key.1 == index)?;
            let half = self.halves.get(&key)?.iter().find(|half| half.session() == Some(session))?;
            (now < half.expires).then_some(half.sender)
        })
    }

    /// Links a session that an earlier process had confirmed. Each side is a member, its path, and the index that it
    /// sends to.
    pub fn restore(&mut self, sides: [(usize, UdpPath, u32); 2], expires: Moment, now: Moment) -> bool {
        self.last_session += 1;
        let session = self.last_session;
        let activity = Arc::new(Activity::default());
        let keys = sides.map(|(_, path, index)| (path.remote, index));
        for side in 0..2 {
            let (receiver, to, _) = sides[1 - side];
            let stage = Stage::Confirmed { session, side, activity: activity.clone() };
            let half = HalfSession { to, sender: sides[side].0, receiver, expires, stage };
            activity.record(side, 0, 0, now);
            if self.insert(keys[side], half, now).is_err() {
                return false;
            }
        }
        self.publish(session, keys);
        true
    }

    /// Answers the sender under `key` from the address of the relay's that it has just used.
    fn follow_local(&mut self, key: RouteKey, from: UdpPath) {
        let sessions: Vec<_> =
            self.halves.get(&key).into_iter().flatten().filter_map(HalfSession::session).collect();
        for session in sessions {
            let Some(Published { keys, flow }) = self.published.get_mut(&session) else { continue };
            let side = usize::from(keys[1] == key);
            if flow.flow().legs[side].path != from {
                flow.change(|flow| flow.legs[side].path = from);
                let ways_back = self.halves.get_mut(&keys[1 - side]).into_iter().flatten();
                for half in ways_back.filter(|half| half.session() == Some(session)) {
                    half.to = from;
                }
                self.collided = true;
            }
        }
    }

    pub fn count(&self, now: Moment) -> usize {
        let halves = self.halves.values().flatten();
        halves.filter(|half| half.session().is_some() && now < half.expires).count().div_ceil(2)
    }

    /// The responders under `key` that still wait for the initiator's first data.
    pub fn unconfirmed(&self, key: RouteKey, now: Moment) -> impl Iterator<Item = UdpPath> {
        let halves = self.halves.get(&key).into_iter().flatten();
        halves.filter(move |half| half.session().is_none() && now < half.expires).map(|half| half.to)
    }

    /// Adds a half, in place of any under `key` that leads to the same address.
    pub fn insert(&mut self, key: RouteKey, half: HalfSession, now: Moment) -> Result<(), HubDrop> {
        if self.halves.len() >= LINKS.min(self.room.saturating_mul(2)) {
            return Err(HubDrop::Full);
        }
        let halves = self.halves.entry(key).or_default();
        self.collided |= !halves.is_empty();
        remove(halves, &mut self.published, |old| old.expires <= now || old.to.remote == half.to.remote);
        if halves.len() >= COLLISIONS {
            return Err(HubDrop::Full);
        }
        halves.reserve_exact(1);
        halves.push(half);
        self.update_ambiguity(key);
        Ok(())
    }

    /// Finds the halves for a data message, and confirms them. `on_confirm` gets each newly confirmed half and
    /// its initiator's index.
    pub fn route(
        &mut self,
        from: UdpPath,
        index: u32,
        now: Moment,
        mut on_confirm: impl FnMut(&HalfSession, u32),
    ) -> Option<DataRoute> {
        let key = (from.remote, index);
        let halves = self.halves.get_mut(&key)?;
        remove(halves, &mut self.published, |half| half.expires <= now);
        let mut ways_back = Vec::new();
        for half in halves.iter_mut() {
            let Stage::Unconfirmed { initiator_index } = half.stage else { continue };
            self.last_session += 1;
            let session = self.last_session;
            let activity = Arc::new(Activity::default());
            for side in 0..2 {
                activity.record(side, 0, 0, now);
            }
            half.expires = now + LINK_LIFETIME;
            half.stage = Stage::Confirmed { session, side: 0, activity: activity.clone() };
            on_confirm(half, initiator_index);
            let stage = Stage::Confirmed { session, side: 1, activity };
            let back = HalfSession {
                to: from,
                sender: half.receiver,
                receiver: half.sender,
                expires: half.expires,
                stage,
            };
            ways_back.push((session, (half.to.remote, initiator_index), back));
        }
        self.follow_local(key, from);
        let route = self.copy_of(key, from.local);
        for (session, back_key, back) in ways_back {
            // Without room the session carries nothing back, and the peers make a new one.
            if self.insert(back_key, back, now).is_ok() {
                self.publish(session, [key, back_key]);
            }
        }
        self.update_ambiguity(key);
        route
    }

    fn copy_of(&self, key: RouteKey, local: Option<IpAddr>) -> Option<DataRoute> {
        let halves = self.halves.get(&key)?;
        let sender = halves.first()?.sender;
        let activities = halves.iter().filter_map(|half| match &half.stage {
            Stage::Unconfirmed { .. } => None,
            Stage::Confirmed { side, activity, .. } => Some((activity.clone(), *side)),
        });
        Some(DataRoute {
            to: halves.iter().map(|half| half.to).collect(),
            local,
            sender,
            payer: self.members[sender].1.clone(),
            activities: activities.collect(),
            expires: halves.iter().map(|half| half.expires).min()?,
        })
    }

    /// Opens a session's flow, unless it lacks a half. An address that answers itself can replace its own.
    fn publish(&mut self, session: u64, keys: [RouteKey; 2]) {
        let half_at = |key| self.halves.get(&key)?.iter().find(|half| half.session() == Some(session));
        let [Some(out), Some(back)] = keys.map(half_at) else { return };
        let Stage::Confirmed { side: 0, activity, .. } = &out.stage else { return };
        let leg = |path, (_, index): RouteKey, member: usize| Leg {
            path,
            socket: self.socket,
            matches: Match::WireGuardIndex(index),
            payer: self.members[member].1.clone(),
        };
        let legs = [leg(back.to, keys[0], out.sender), leg(out.to, keys[1], back.sender)];
        let flow = self.flows.open(Flow {
            keys: vec![self.members[out.sender].0, self.members[back.sender].0],
            expires: Some(out.expires),
            needs_shard: is_shared(&self.halves, keys),
            ..Flow::new(FlowKind::Hub, legs, activity.clone())
        });
        self.by_index.extend(keys.map(|(_, index)| (index, session)));
        self.published.insert(session, Published { keys, flow });
    }

    /// Call it when the halves under `key` have changed.
    fn update_ambiguity(&mut self, key: RouteKey) {
        for session in self.halves.get(&key).into_iter().flatten().filter_map(HalfSession::session) {
            let Some(Published { keys, flow }) = self.published.get_mut(&session) else { continue };
            let is_ambiguous = is_shared(&self.halves, *keys);
            if flow.flow().needs_shard != is_ambiguous {
                flow.change(|flow| flow.needs_shard = is_ambiguous);
            }
        }
    }

    /// Ends a member's sessions, and says whether it had any.
    pub fn disconnect(&mut self, member: usize) -> bool {
        self.remove_everywhere(|half| half.sender == member || half.receiver == member)
    }

    pub fn expire(&mut self, now: Moment) {
        self.remove_everywhere(|half| half.expires <= now);
        self.halves.retain(|_, halves| !halves.is_empty());
        self.by_index.retain(|(_, session)| self.published.contains_key(session));
        // A burst of handshakes should not cost memory for good.
        self.halves.shrink_to(2 * self.halves.len());
    }

    fn remove_everywhere(&mut self, is_doomed: impl Fn(&HalfSession) -> bool) -> bool {
        let mut changed = Vec::new();
        for (key, halves) in &mut self.halves {
            if remove(halves, &mut self.published, &is_doomed) {
                changed.push(*key);
            }
        }
        for key in changed.iter() {
            self.update_ambiguity(*key);
        }
        !changed.is_empty()
    }
}

/// Says whether it removed any. A flow closes with the first of its two halves.
fn remove(
    halves: &mut Vec<HalfSession>,
    published: &mut BTreeMap<u64, Published>,
    is_doomed: impl Fn(&HalfSession) -> bool,
) -> bool {
    let before = halves.len();
    for session in halves.extract_if(.., |half| is_doomed(half)).filter_map(|half| half.session()) {
        published.remove(&session);
    }
    halves.len() < before
}

fn is_shared(halves: &HashMap<RouteKey, Vec<HalfSession>>, keys: [RouteKey; 2]) -> bool {
    keys.iter().any(|key| halves.get(key).is_some_and(|halves| halves.len() > 1))
}

relayd_common::reasons! {
    /// Why the hub dropped a datagram.
    pub enum HubDrop {
        Malformed = "malformed",
        /// The byte that ended a train which arrived in pieces. It is no fault.
        TrainTail = "train_tail",
        /// A handshake that is for no member, or for one of another group.
        BadMac = "bad_mac",
        /// No handshake linked this index to this address.
        UnknownIndex = "unknown_index",
        /// The member has not been heard from, and nobody else in its group is calling.
        MemberAbsent = "member_absent",
        HandshakeRate = "handshake_rate",
        Full = "hub_full",
    }
}
