//! Where a forwarded port leads, while the name behind it changes.

use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use relayd_common::Moment;
use relayd_common::limits::problems::{ANSWER_TIME, RECENT};
use relayd_wireguard::HANDSHAKE_PATIENCE;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::base::listen::canonical;

/// Between look-ups of a target's name.
const RESOLVE: Duration = Duration::from_secs(60);
/// The least time between look-ups, which unanswered handshakes bring forward.
const RESOLVE_SOONEST: Duration = Duration::from_secs(2);
/// How long a look-up may take.
const RESOLVE_TIME: Duration = Duration::from_secs(10);
/// Addresses of a target's name that are tried side by side.
const TARGET_ADDRESSES: usize = 4;
/// How long another address must answer, while one that has worked does not, to take its place.
pub(super) const RIVAL_LEAD: Duration = Duration::from_secs(1);

/// Silence proves nothing, since a keep-alive gets no answer. So an address is left only for one that answers.
pub(super) struct Target {
    state: Mutex<State>,
    destination: watch::Sender<Destination>,
    lookup_due: Notify,
    /// Zero until the present address has answered.
    last_answer_micros: AtomicU64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Destination {
    pub address: Option<SocketAddr>,
    /// Counts the times that a reload has named another target. Its sessions then end.
    pub epoch: u32,
}

/// Only the target can tell a client from a stranger, by answering it.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    Known,
    Unknown,
}

#[derive(Default)]
struct State {
    name: String,
    /// What the name has.
    addresses: Vec<SocketAddr>,
    /// Another address that has answered, and when it first did.
    rival: Option<(SocketAddr, Moment)>,
    /// When a client last repeated a request that had no answer, for each [`Caller`].
    last_overdue: [Moment; 2],
}

impl Target {
    pub fn new(name: &str) -> Self {
        let target = Self {
            state: Mutex::default(),
            destination: watch::Sender::default(),
            lookup_due: Notify::new(),
            last_answer_micros: AtomicU64::new(0),
        };
        target.rename(name);
        target
    }

    pub fn rename(&self, name: &str) {
        let mut state = self.state.lock();
        *state = State { name: name.into(), ..State::default() };
        self.last_answer_micros.store(0, Relaxed);
        let address = name.parse().ok().map(canonical);
        self.destination
            .send_modify(|destination| *destination = Destination { address, epoch: destination.epoch + 1 });
        self.lookup_due.notify_one();
    }

    pub fn name(&self) -> String {
        self.state.lock().name.clone()
    }

    pub fn destination(&self) -> Destination {
        *self.destination.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Destination> {
        self.destination.subscribe()
    }

    /// Takes an address that is known to answer.
    pub fn settle_on(&self, address: SocketAddr, now: Moment) {
        self.last_answer_micros.store(now.as_micros(), Relaxed);
        self.destination.send_modify(|destination| destination.address = Some(address));
    }

    /// Writes at most once a second, because all shards share this.
    #[inline]
    pub fn note_answer(&self, now: Moment) {
        if now.since(self.last_answer()) > Duration::from_secs(1) {
            self.last_answer_micros.store(now.as_micros(), Relaxed);
        }
    }

    #[inline]
    fn last_answer(&self) -> Moment {
        Moment::from_micros(self.last_answer_micros.load(Relaxed))
    }

    #[inline]
    pub fn has_answered(&self) -> bool {
        self.last_answer() != Moment::START
    }

    /// Call it for a request while the address has never answered, or has left one waiting. Returns the other
    /// addresses that should get a copy.
    #[cold]
    pub fn doubt(&self, overdue: Option<Caller>, now: Moment) -> Vec<SocketAddr> {
        if let Some(caller) = overdue {
            self.state.lock().last_overdue[caller as usize] = now;
            self.lookup_due.notify_one();
        }
        let is_silent = now.since(self.last_answer()) > HANDSHAKE_PATIENCE;
        let current = self.destination().address;
        let addresses = self.state.lock().addresses.clone();
        addresses.into_iter().filter(|&address| is_silent && Some(address) != current).collect()
    }

    /// Whether clients keep calling, and it answers none of them.
    pub fn is_silent(&self, caller: Caller, now: Moment) -> bool {
        let last_overdue = self.state.lock().last_overdue[caller as usize];
        now.since(last_overdue) < RECENT && last_overdue.since(self.last_answer()) > ANSWER_TIME
    }

    /// Hears an answer from an address other than the shard's. Says whether it is the target's now.
    #[cold]
    pub fn hear_rival(&self, address: SocketAddr, now: Moment) -> bool {
        let mut state = self.state.lock();
        if self.destination().address == Some(address) {
            return true;
        }
        if !state.addresses.contains(&address) || now.since(self.last_answer()) <= HANDSHAKE_PATIENCE {
            return false;
        }
        // The one that has worked may be about to answer the same request.
        let rival = state.rival.filter(|&(rival, since)| rival == address && since > self.last_answer());
        let (_, since) = *state.rival.insert(rival.unwrap_or((address, now)));
        let has_won = !self.has_answered() || now.since(since) >= RIVAL_LEAD;
        if has_won {
            tracing::info!(target_name = ?state.name, %address, "forwarding to the address that answers");
            self.settle_on(address, now);
        }
        has_won
    }

    /// Looks the name up again and again. A failure leaves the last good addresses in use.
    pub async fn follow(&self) {
        let mut failing = false;
        loop {
            let name = self.name();
            if name.parse::<SocketAddr>().is_ok() {
                self.lookup_due.notified().await;
                continue;
            }
            let lookup = timeout(RESOLVE_TIME, tokio::net::lookup_host(&name)).await;
            match lookup.map_err(std::io::Error::from).flatten() {
                Ok(found) => {
                    self.learn(&name, found.map(canonical).collect());
                    failing = false;
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!(
                        "cannot resolve the target {name:?}: {error}. Check the name; relayd keeps trying."
                    );
                }
                Err(_) => {}
            }
            let mut changes = self.subscribe();
            let epoch = changes.borrow().epoch;
            let due = async {
                sleep(RESOLVE_SOONEST).await;
                if self.destination().address.is_some() {
                    let _ = timeout(RESOLVE, self.lookup_due.notified()).await;
                }
            };
            tokio::select! {
                () = due, if self.name() == name => {}
                _ = changes.wait_for(|destination| destination.epoch != epoch), if self.name() == name => {}
                else => {}
            }
        }
    }

    /// Stays with the present address while the name has it.
    fn learn(&self, name: &str, mut found: Vec<SocketAddr>) {
        let mut state = self.state.lock();
        let Some(&preferred) = found.first().filter(|_| state.name == name) else { return };
        if self.destination().address.is_none_or(|current| !found.contains(&current)) {
            tracing::info!(target_name = ?name, address = %preferred, "forwarding to a new address");
            self.settle_on(preferred, Moment::START);
        }
        // One of the other family is the likeliest to differ.
        found.sort_by_key(|address| address.is_ipv4() == preferred.is_ipv4());
        found.dedup();
        found.truncate(TARGET_ADDRESSES);
        state.addresses = found;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_living_address_is_kept_and_a_dead_one_gives_way() {
        let [a, b, c] = [1, 2, 3].map(|host| SocketAddr::from(([192, 0, 2, host], 1)));
        let at = |seconds| Moment::BOOT + Duration::from_secs(seconds);
        let target = Target::new("home.test:1");
        let address = || target.destination().address;
        target.learn("home.test:1", vec![a, b]);
        assert_eq!((address(), target.doubt(None, at(0))), (Some(a), vec![b]));
        assert!(!target.hear_rival(c, at(0)) && target.hear_rival(b, at(0)));

        // Long silence, and a request that both answer.
        target.learn("home.test:1", vec![a, b]);
        assert_eq!(target.doubt(Some(Caller::Known), at(100)), [a]);
        assert!(!target.hear_rival(a, at(100)));
        target.note_answer(at(100));
        assert!(!target.hear_rival(a, at(200)) && address() == Some(b));

        assert!(target.hear_rival(a, at(205)) && address() == Some(a));
        target.learn("home.test:1", Vec::new());
        assert_eq!(address(), Some(a));
        target.learn("home.test:1", vec![c]);
        assert_eq!(address(), Some(c));
    }
}
