use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use relayd_common::limits::wireguard::{STRANGER_INITIATIONS, STRANGER_MACS};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, Rate, UdpPath};
use relayd_sessions::{Account, Flows};
use relayd_wire::key::{KEY_LEN, NodeKey};

use super::HubDrop;
use super::state::State;
use crate::Mac1;

struct Member {
    mac: Mac1,
    group: usize,
}

/// What all shards share. Members and groups are known by their numbers.
pub struct Hub {
    members: Vec<Member>,
    stranger_rate: Rate,
    /// Changes when a route that a shard may have cached does.
    pub(super) epoch: AtomicU64,
    pub(super) state: Mutex<State>,
}

impl Hub {
    /// Takes each member's public key and group.
    pub fn new(members: impl Iterator<Item = ([u8; KEY_LEN], usize)>) -> Self {
        let (keys, members): (Vec<_>, Vec<_>) = members
            .map(|(key, group)| (NodeKey::from_bytes(key), Member { mac: Mac1::of(&key), group }))
            .unzip();
        let groups = members.iter().map(|member| member.group + 1).max().unwrap_or(0);
        let per_second = (STRANGER_MACS / members.len().max(1) as u64).clamp(1, STRANGER_INITIATIONS);
        let state = Mutex::new(State::new(keys, groups));
        Self { members, stranger_rate: Rate::new(per_second, per_second), epoch: AtomicU64::new(0), state }
    }

    /// Bounds its tables to what this many sessions need.
    pub fn with_room_for(self, sessions: usize) -> Self {
        self.state.lock().sessions.room = sessions;
        self
    }

    /// Publishes confirmed sessions in `flows`. `port` is the hub's own, and `accounts` has each member's payer.
    pub fn with_flows(self, flows: Flows, port: u16, accounts: Vec<Arc<Account>>) -> Self {
        self.state.lock().sessions.publish_to(flows, port, accounts);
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

    pub fn sessions(&self, now: Moment) -> usize {
        self.state.lock().sessions.count(now)
    }

    /// Ends a member's sessions, and says whether it had any.
    pub fn disconnect(&self, member: usize) -> bool {
        let had_any = self.state.lock().disconnect(member);
        self.epoch.fetch_add(1, Ordering::Release);
        had_any
    }

    /// The MACs are computed outside the lock.
    fn addressee(&self, datagram: &[u8]) -> Result<(usize, usize), HubDrop> {
        let member =
            self.members.iter().position(|member| member.mac.matches(datagram)).ok_or(HubDrop::BadMac)?;
        Ok((member, self.members[member].group))
    }

    pub(super) fn initiate(
        &self,
        from: UdpPath,
        index: u32,
        datagram: &[u8],
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        self.state.lock().pay_for_initiation(from.remote, self.stranger_rate, now)?;
        let (member, group) =
            self.addressee(datagram).inspect_err(|_| self.state.lock().penalize(from.remote, now))?;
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
        let (initiator, group) = self.addressee(datagram)?;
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
