//! Where a forwarded port leads, while the name behind it changes.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use relayd_common::Moment;
use relayd_common::limits::wireguard::{RESOLVE, RESOLVE_SOONEST, RESOLVE_TIME, TARGET_SILENCE};
use relayd_runtime::Clock;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::base::listen::canonical;

pub(super) struct Target {
    pub name: String,
    address: watch::Sender<Option<SocketAddr>>,
    doubted: Notify,
    last_answer_micros: AtomicU64,
}

impl Target {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            address: watch::Sender::new(name.parse().ok().map(canonical)),
            doubted: Notify::new(),
            last_answer_micros: AtomicU64::new(0),
        }
    }

    pub fn address(&self) -> Option<SocketAddr> {
        *self.address.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<Option<SocketAddr>> {
        self.address.subscribe()
    }

    /// Asks for a new look-up, because a handshake went unanswered.
    pub fn doubt(&self) {
        self.doubted.notify_one();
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

    /// Looks the name up again and again. A failure leaves the last good address in use.
    pub async fn follow(&self, clock: Clock) {
        let mut doubted = false;
        let mut failing = false;
        let mut moved = Moment::START;
        while self.name.parse::<SocketAddr>().is_err() {
            let lookup = timeout(RESOLVE_TIME, tokio::net::lookup_host(&self.name)).await;
            match lookup.map_err(std::io::Error::from).flatten() {
                Ok(found) => {
                    let is_dead =
                        doubted && clock.now().since(self.last_answer().max(moved)) > TARGET_SILENCE;
                    let chosen = choose(found.map(canonical).collect(), self.address(), is_dead);
                    if let Some(address) = chosen.filter(|_| chosen != self.address()) {
                        tracing::info!(target_name = ?self.name, %address, "forwarding to a new address");
                        self.address.send_replace(chosen);
                        moved = clock.now();
                    }
                    failing = false;
                }
                Err(error) if !std::mem::replace(&mut failing, true) => {
                    tracing::warn!(
                        "cannot resolve the target {:?}: {error}. Check the name; relayd keeps trying.",
                        self.name
                    );
                }
                Err(_) => {}
            }
            sleep(RESOLVE_SOONEST).await;
            doubted = self.address().is_some() && timeout(RESOLVE, self.doubted.notified()).await.is_ok();
        }
    }
}

/// Stays with the current address while the name has it and it lives. Otherwise takes the next.
fn choose(mut found: Vec<SocketAddr>, current: Option<SocketAddr>, is_dead: bool) -> Option<SocketAddr> {
    let preferred = found.first().copied();
    // Servers shuffle their answers, so "next" needs an order of its own.
    found.sort();
    found.dedup();
    match found.iter().position(|&address| Some(address) == current) {
        Some(place) => Some(found[(place + usize::from(is_dead)) % found.len()]),
        None => preferred.or(current),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_living_address_is_kept_and_a_dead_one_gives_way() {
        let [a, b, c] = [1, 2, 3].map(|host| SocketAddr::from(([192, 0, 2, host], 1)));
        assert_eq!(choose(vec![b, a], None, false), Some(b));
        assert_eq!(choose(vec![b, a], Some(a), false), Some(a));
        assert_eq!([a, b].map(|dead| choose(vec![b, a], Some(dead), true)), [Some(b), Some(a)]);
        assert_eq!(choose(vec![c], Some(a), false), Some(c));
        assert_eq!(choose(Vec::new(), Some(a), true), Some(a));
    }
}
