use std::collections::VecDeque;
use std::net::SocketAddr;

use relayd_common::limits::wireguard::{CALLER_LIFETIME, CALLERS, CALLERS_PER_IP, FAN_OUT};
use relayd_common::{Bucket, Moment, UdpPath};

/// The addresses that recently sent a valid initiation within one group. A member that has moved, or has never
/// been seen, is among them, because its keep-alive makes it call.
#[derive(Default)]
pub(super) struct Callers {
    /// The newest first.
    recent: VecDeque<(UdpPath, Moment)>,
    copies: Bucket,
}

impl Callers {
    pub fn note(&mut self, caller: UdpPath, now: Moment) {
        self.recent.retain(|(known, at)| known.remote != caller.remote && now.since(*at) < CALLER_LIFETIME);
        let is_neighbour = |(known, _): &(UdpPath, Moment)| {
            relayd_common::network(&known.remote) == relayd_common::network(&caller.remote)
        };
        if self.recent.iter().filter(|known| is_neighbour(known)).count() >= CALLERS_PER_IP {
            let oldest = self.recent.iter().rposition(is_neighbour);
            oldest.and_then(|place| self.recent.remove(place));
        }
        self.recent.truncate(CALLERS - 1);
        self.recent.push_front((caller, now));
    }

    pub fn contains(&self, address: SocketAddr) -> bool {
        self.recent.iter().any(|(known, _)| known.remote == address)
    }

    /// Appends the callers to `to`, within the fan-out rate, except for `from` and the addresses already there.
    pub fn fan_out(&mut self, from: SocketAddr, now: Moment, to: &mut Vec<UdpPath>) {
        let taken: Vec<_> = to.iter().map(|path| path.remote).chain([from]).collect();
        let others = self.recent.iter().map(|(path, _)| *path).filter(|path| !taken.contains(&path.remote));
        to.extend(others.take_while(|_| self.copies.take(FAN_OUT, now)));
    }
}
