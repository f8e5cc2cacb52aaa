//! Introduces WireGuard peers that both have the relay as their endpoint.
//!
//! An initiation's MAC1 names the member that it is for. The response links the two sides' indices, and the
//! initiator's first data message shows that it accepted that response. From then on data goes by address and
//! receiver index. The hub can verify none of this, so nothing that it believes may shut another claim out.

mod callers;
mod router;
mod state;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::sync::atomic::Ordering;

use relayd_common::limits::wireguard::{STRANGER_INITIATIONS, STRANGER_MACS};
use relayd_common::sync::{AtomicU64, Mutex};
use relayd_common::{Moment, Rate, UdpPath};
use relayd_wire::key::KEY_LEN;

pub use self::router::{Delivery, Router};
use self::state::State;
use crate::Mac1;

relayd_common::reasons! {
    /// Why the hub dropped a datagram.
    pub enum HubDrop {
        Malformed = "malformed",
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

struct Member {
    mac: Mac1,
    group: usize,
}

/// What all shards share. Members and groups are known by their numbers.
pub struct Hub {
    members: Vec<Member>,
    stranger_rate: Rate,
    /// Changes when a link that a shard may have cached does.
    epoch: AtomicU64,
    state: Mutex<State>,
}

impl Hub {
    /// Takes each member's public key and group.
    pub fn new(members: impl Iterator<Item = ([u8; KEY_LEN], usize)>) -> Self {
        let members: Vec<_> = members.map(|(key, group)| Member { mac: Mac1::of(&key), group }).collect();
        let groups = members.iter().map(|member| member.group + 1).max().unwrap_or(0);
        let per_second = (STRANGER_MACS / members.len().max(1) as u64).clamp(1, STRANGER_INITIATIONS);
        let state = Mutex::new(State::new(members.len(), groups));
        Self { members, stranger_rate: Rate::new(per_second, per_second), epoch: AtomicU64::new(0), state }
    }

    /// Bounds its tables to what this many sessions need.
    pub fn with_room_for(self, sessions: usize) -> Self {
        self.state.lock().room = sessions;
        self
    }

    /// Where each member was last confirmed.
    pub fn addresses(&self) -> Vec<Option<SocketAddr>> {
        self.state.lock().homes.iter().map(|home| home.map(|path| path.remote)).collect()
    }

    pub fn sessions(&self, now: Moment) -> usize {
        self.state.lock().sessions(now)
    }

    /// Ends a member's sessions, and says whether it had any.
    pub fn disconnect(&self, member: usize) -> bool {
        let had_any = self.state.lock().unlink(member);
        self.epoch.fetch_add(1, Ordering::Release);
        had_any
    }

    /// The MACs are computed outside the lock.
    fn addressee(&self, datagram: &[u8]) -> Result<(usize, usize), HubDrop> {
        let member =
            self.members.iter().position(|member| member.mac.matches(datagram)).ok_or(HubDrop::BadMac)?;
        Ok((member, self.members[member].group))
    }

    fn initiate(
        &self,
        from: UdpPath,
        index: u32,
        datagram: &[u8],
        now: Moment,
        to: &mut Vec<UdpPath>,
    ) -> Result<(), HubDrop> {
        self.state.lock().pay_for_initiation(from.remote, self.stranger_rate, now)?;
        let (member, group) =
            self.addressee(datagram).inspect_err(|_| self.state.lock().fine(from.remote, now))?;
        self.state.lock().initiate(from, index, member, group, now, to)
    }

    fn respond(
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

    /// Runs something that may add to a link which a shard has cached.
    fn change<T>(&self, act: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let outcome = act(&mut state);
        if std::mem::take(&mut state.collided) {
            self.epoch.fetch_add(1, Ordering::Release);
        }
        outcome
    }
}
