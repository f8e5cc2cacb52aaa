//! The shares of the budget that threads draw on, and the return of free memory to the system.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::{Budget, Charge, Counter, Share, leaves_room};
use relayd_derp::Close;
use relayd_wire::finding::Finding;

use super::process;

/// On a relay that has members, strangers leave the clients' share divided by this to them.
const MEMBER_HEADROOM: usize = 4;
/// Between two checks whether the allocator holds memory that it could give back.
const TRIM: Duration = Duration::from_secs(2);
/// How much it must have come to hold.
const TRIM_BYTES: usize = 4 << 20;
/// Descriptors that logged-in clients leave to newcomers, so that a refusal can be explained. At most an eighth.
const DESCRIPTOR_HEADROOM: usize = 64;

pub(crate) struct Shares {
    pub budget: Budget,
    pub logins: Share,
    pub clients: Share,
    pub peers: Share,
    pub queues: Share,
    /// `None` where TCP buffers are left to the kernel.
    pub tcp: Option<Share>,
    pub admin: Share,
    /// Those of logged-in clients.
    pub descriptors: Share,
    /// Logins that admission let in, and that found no seat.
    pub turned_away: Counter,
    headroom: usize,
    held: Arc<Mutex<HashMap<Party, usize>>>,
}

/// Those who may take nearly every seat together, but never the last.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Party {
    Tenant(Arc<str>),
    /// The strangers of one IPv4 address or IPv6 /64.
    Network(u64),
}

/// What a logged-in client holds of the budget.
pub(crate) struct Seat {
    pub priority: Priority,
    _memory: Charge,
    _descriptor: Charge,
    party: Option<Party>,
    held: Arc<Mutex<HashMap<Party, usize>>>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        let mut held = self.held.lock();
        if let Some((party, seats)) = self.party.take().and_then(|party| held.remove_entry(&party)) {
            held.extend((seats > 1).then_some((party, seats - 1)));
        }
    }
}

/// Who is first to be turned away.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Nobody vouches for it, on a relay that also has members.
    Stranger,
    Member,
    /// It carries other clients' traffic, and is never refused.
    MeshPeer,
}

impl Shares {
    /// `descriptors` are those that the DERP listener's connections may hold.
    pub fn new(budget: Budget, peers: Share, descriptors: usize) -> Self {
        let headroom = (descriptors / 8).clamp(1, DESCRIPTOR_HEADROOM);
        Self {
            budget,
            logins: Share::new(budget.login_bytes),
            clients: Share::new(budget.client_bytes),
            peers,
            queues: Share::new(budget.queue_bytes),
            tcp: budget.tcp_bytes.map(Share::new),
            admin: Share::new(budget.admin_bytes),
            descriptors: Share::new(descriptors.saturating_sub(headroom)),
            turned_away: Counter::default(),
            headroom,
            held: Arc::default(),
        }
    }

    /// How many connections may be logging in now.
    pub fn pending_places(&self) -> usize {
        self.budget.pending_connections.min(self.descriptors.free().saturating_add(self.headroom))
    }

    pub fn seat(&self, tls: bool, priority: Priority, party: Option<Party>) -> Result<Seat, Close> {
        let mut held = self.held.lock();
        let seats = party.as_ref().and_then(|party| held.get(party)).copied().unwrap_or(0);
        let take = |share: &Share, amount: usize| {
            let for_members =
                if priority == Priority::Stranger { share.limit() / MEMBER_HEADROOM } else { 0 };
            match priority {
                Priority::MeshPeer => Some(share.force(amount)),
                _ if leaves_room(share.free().saturating_sub(for_members) / amount, seats) => {
                    share.take(amount)
                }
                _ => None,
            }
        };
        let _memory = take(&self.clients, self.budget.client_cost(tls)).ok_or(Close::MemoryBudget)?;
        let _descriptor = take(&self.descriptors, 1).ok_or(Close::OpenFileLimit)?;
        held.extend(party.clone().map(|party| (party, seats + 1)));
        Ok(Seat { priority, _memory, _descriptor, party, held: self.held.clone() })
    }

    pub fn most_clients(&self, tls: bool) -> usize {
        (self.clients.limit() / self.budget.client_cost(tls)).min(self.descriptors.limit())
    }

    /// Each share of memory, by its label in the metrics.
    pub fn parts(&self) -> impl Iterator<Item = (&'static str, &Share)> {
        let always = [
            ("clients", &self.clients),
            ("queues", &self.queues),
            ("peers", &self.peers),
            ("logins", &self.logins),
            ("admin", &self.admin),
        ];
        always.into_iter().chain(self.tcp.as_ref().map(|share| ("tcp", share)))
    }

    pub fn condition(&self, tls: bool) -> Finding {
        let (clients, most) = (self.descriptors.used(), self.most_clients(tls));
        let summary = format!("{clients} of {most} clients, in {} MiB", self.budget.memory >> 20);
        let fix = match most == self.descriptors.limit() {
            true => "Raise the open-file limit (LimitNOFILE, or the container's nofile ulimit).",
            false => "Give the relay more memory.",
        };
        let problem = format!("The relay is nearly full, and will turn newcomers away. {fix}");
        Finding::new("memory", summary, (clients > most / 10 * 9).then_some(problem))
    }

    /// Trims the heap whenever what is resident and not charged has grown.
    pub async fn keep_trimming(&self) {
        let uncharged = || {
            let in_process =
                [&self.clients, &self.queues, &self.peers].map(Share::used).iter().sum::<usize>();
            process::memory_bytes("RssAnon:").unwrap_or(0.0) - in_process as f64
        };
        let mut least = uncharged();
        let mut is_settling = false;
        loop {
            tokio::time::sleep(TRIM).await;
            let before = uncharged();
            let has_grown = before > least + TRIM_BYTES as f64;
            if has_grown || is_settling {
                let _ = tokio::task::spawn_blocking(relayd_runtime::host::trim_heap).await;
                least = uncharged();
                // Idle clients and pools give back what a burst took only some seconds later.
                is_settling = has_grown || before - least > TRIM_BYTES as f64 / 4.0;
            }
            least = least.min(before);
        }
    }
}

#[cfg(test)]
mod tests {
    use relayd_common::Resources;

    use super::*;

    fn fill(shares: &Shares, priority: Priority, seats: &mut Vec<Seat>) -> (usize, Close) {
        loop {
            match shares.seat(false, priority, None) {
                Ok(seat) => seats.push(seat),
                Err(reason) => return (seats.len(), reason),
            }
        }
    }

    #[test]
    fn strangers_give_way_before_members_and_a_mesh_peer_never() {
        let budget = Budget::new(Resources { memory: 128 << 20, ..Resources::UNLIMITED }, 2);
        let mut seats = Vec::new();
        let shares = Shares::new(budget, Share::default(), 100_000);
        assert_eq!(fill(&shares, Priority::Stranger, &mut seats), (1568, Close::MemoryBudget));
        assert_eq!(fill(&shares, Priority::Member, &mut seats), (2090, Close::MemoryBudget));
        assert!(
            shares.seat(false, Priority::MeshPeer, None).is_ok()
                && shares.condition(false).advice().is_some()
        );

        seats.clear();
        let shares = Shares::new(budget, Share::default(), 80);
        assert_eq!(fill(&shares, Priority::Member, &mut seats), (70, Close::OpenFileLimit));
        assert_eq!(shares.pending_places(), 10);
    }

    #[test]
    fn one_party_takes_nearly_every_seat_and_never_the_last() {
        let shares = Shares::new(Budget::new(Resources::UNLIMITED, 2), Share::default(), 1064);
        let fill = |party: Party| {
            Vec::from_iter(std::iter::from_fn(|| {
                shares.seat(false, Priority::Member, Some(party.clone())).ok()
            }))
        };
        let parties = [Party::Network(1), Party::Tenant("lab".into()), Party::Network(2)];
        assert_eq!(parties.map(fill).map(|seats| seats.len()), [942, 55, 3]);
        assert!(shares.held.lock().is_empty());
    }
}
