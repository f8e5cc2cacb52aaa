use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use relayd_common::limits::wireguard::LINK_LIFETIME;
use relayd_common::sync::{AtomicU64, Mutex, RwLock};
use relayd_common::{Moment, Rate, UdpPath};
use relayd_sessions::{Account, Flows};
use relayd_wire::key::{KEY_LEN, NodeKey};

use super::HubDrop;
use super::state::State;
use crate::Mac1;

/// Initiations a second from addresses that no member is known at.
const STRANGER_INITIATIONS: u64 = 1000;
/// The MACs that they may cost together in a second.
const STRANGER_MACS: u64 = 300_000;

/// A public key, the number of its group, and who pays for what it sends.
#[derive(Clone)]
pub struct Member {
    pub key: [u8; KEY_LEN],
    pub group: usize,
    pub payer: Arc<Account>,
}

struct Listed {
    key: [u8; KEY_LEN],
    mac: Mac1,
    group: usize,
}

/// What all shards share. A member keeps its number for as long as it is one.
pub struct Hub {
    /// Locked before `state`, and for all of a handshake, so that no number changes hands meanwhile.
    members: RwLock<Vec<Option<Listed>>>,
    /// Changes when a route that a shard may have cached does.
    pub(super) epoch: AtomicU64,
    pub(super) state: Mutex<State>,
}

impl Hub {
    /// Takes each member's public key and group.
    pub fn new(members: impl Iterator<Item = ([u8; KEY_LEN], usize)>) -> Self {
        let hub = Self {
            members: RwLock::new(Vec::new()),
            epoch: AtomicU64::new(0),
            state: Mutex::new(State::new()),
        };
        hub.set_members(
            members
                .map(|(key, group)| Member { key, group, payer: Account::keyless(&Default::default()) })
                .collect(),
        );
        hub
    }

    /// Those that stay in their group are not disturbed. The sessions of the others end.
    pub fn set_members(&self, wanted: Vec<Member>) {
        let mut members = self.members.write();
        let mut state = self.state.lock();
        let groups: BTreeMap<_, _> = wanted.iter().map(|member| (member.key, member.group)).collect();
        let mut left_groups = BTreeSet::new();
        for (number, place) in members.iter_mut().enumerate() {
            if let Some(gone) = place.take_if(|listed| groups.get(&listed.key) != Some(&listed.group)) {
                state.disconnect(number);
                left_groups.insert(gone.group);
            }
        }
        let staying: BTreeMap<_, _> =
            members.iter().flatten().map(|listed| (listed.key, listed.group)).collect();
        for group in staying.values() {
            _ = left_groups.remove(group);
        }
        for group in left_groups {
            state.clear_group(group);
        }

        let mut number = 0;
        for Member { key, group, payer } in
            wanted.into_iter().filter(|member| !staying.contains_key(&member.key))
        {
            number += members[number..].iter().take_while(|place| place.is_some()).count();
            if number == members.len() {
                members.push(None);
            }
            members[number] = Some(Listed { key, mac: Mac1::of(&key), group });
            state.grow(number, group);
            state.sessions.set_member(number, NodeKey::from_bytes(key), payer);
        }
        self.epoch.fetch_add(1, Ordering::Release);
    }

    /// Each member's number.
    pub fn numbers(&self) -> BTreeMap<[u8; KEY_LEN], usize> {
        let members = self.members.read();
        members
            .iter()
            .enumerate()
            .filter_map(|(number, listed)| Some((listed.as_ref()?.key, number)))
            .collect()
    }

    /// Carries on a session that an earlier process had confirmed, if its members still share a group. Each side is a
    /// member, its path, and the index that it sends to.
    pub fn restore(&self, sides: [(usize, UdpPath, u32); 2], expires: Moment, now: Moment) -> bool {
        let members = self.members.read();
        let [first, second] = sides.map(|(number, ..)| Some(members.get(number)?.as_ref()?.group));
        if first.is_none() || first != second || expires <= now {
            return false;
        }
        self.change(|state| {
            for (member, path, _) in sides {
                state.homes[member] = Some(path);
            }
            state.sessions.restore(sides, expires.min(now + LINK_LIFETIME), now)
        })
    }

    /// Bounds its tables to what this many sessions need.
    pub fn with_room_for(self, sessions: usize) -> Self {
        self.state.lock().sessions.room = sessions;
        self
    }

    /// Publishes confirmed sessions in `flows`. `socket` is the hub's own, and `accounts` has each member's payer.
    pub fn with_flows(self, flows: Flows, socket: SocketAddr, accounts: Vec<Arc<Account>>) -> Self {
        self.state.lock().sessions.publish_to(flows, socket, accounts);
        self
    }

    /// Drops expired handshakes and sessions, which closes their flows.
    pub fn expire(&self, now: Moment) {
        self.state.lock().sweep(now);
    }

    /// Where each member was last confirmed.
    pub fn addresses(&self) -> Vec<Option<SocketAddr>> {
        self.state.lock().homes.iter().map(|home| home.map(|path| path.remote)).collect()
    }

    /// For each member that has been called since its last confirmed handshake, the first and the latest call.
    pub fn unanswered_calls(&self) -> Vec<Option<[Moment; 2]>> {
        self.state.lock().calls.clone()
    }

    pub fn sessions(&self, now: Moment) -> usize {
        self.state.lock().sessions.count(now)
    }

    /// Ends a member's sessions, and says whether it had any.
    pub fn disconnect(&self, member: usize) -> bool {
        let had_any = self.state.lock().disconnect(member);
        self.epoch.fetch_add(1, Ordering::Release);
        had_any
    }

    pub(super) fn initiate(
        &self,
        from: UdpPath,
        index: u32,
        datagram: &[u8],
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        let members = self.members.read();
        let per_second = (STRANGER_MACS / members.len().max(1) as u64).clamp(1, STRANGER_INITIATIONS);
        self.state.lock().pay_for_initiation(from.remote, Rate::new(per_second, per_second), now)?;
        let (member, group) =
            addressee(&members, datagram).inspect_err(|_| self.state.lock().penalize(from.remote, now))?;
        self.state.lock().initiate(from, index, member, group, now, to)
    }

    pub(super) fn respond(
        &self,
        from: UdpPath,
        indices: [u32; 2],
        datagram: &[u8],
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        self.state.lock().pay_for_response(from.remote, indices[0], now)?;
        let members = self.members.read();
        let (initiator, group) = addressee(&members, datagram)?;
        self.change(|state| state.respond(from, indices, initiator, group, now, to))
    }

    /// Runs `act`, and invalidates the shards' caches if it changed a route that they may hold.
    pub(super) fn change<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = act(&mut state);
        if std::mem::take(&mut state.sessions.collided) {
            self.epoch.fetch_add(1, Ordering::Release);
        }
        outcome
    }
}

/// The member that a handshake message is for, and its group. The MACs are computed outside the state's lock.
fn addressee(members: &[Option<Listed>], datagram: &[u8]) -> Result<(usize, usize), HubDrop> {
    let mut listed =
        members.iter().enumerate().filter_map(|(number, listed)| Some((number, listed.as_ref()?)));
    let (number, member) = listed.find(|(_, member)| member.mac.matches(datagram)).ok_or(HubDrop::BadMac)?;
    Ok((number, member.group))
}
