//! The forwarded ports, of which a reload can add and remove some.

use std::sync::Arc;

use parking_lot::Mutex;

use super::forward::Forward;
use super::udp::{UdpEnv, UdpService};
use crate::config::ForwardOptions;
use crate::{Error, Stats};

pub(crate) struct Forwards {
    env: UdpEnv,
    running: Mutex<Vec<Arc<Forward>>>,
    /// The counts of removed ports, so that no total falls.
    removed: Mutex<Stats>,
}

/// The ports that a reload wants, with the new ones bound already.
pub(crate) struct BoundForwards(Vec<(ForwardOptions, Arc<Forward>)>);

impl Forwards {
    pub fn new(options: &[ForwardOptions], env: &UdpEnv) -> Result<Self, Error> {
        let running = options.iter().map(|options| Forward::bind(options, env)).collect::<Result<_, _>>()?;
        Ok(Self { env: env.clone(), running: Mutex::new(running), removed: Mutex::default() })
    }

    pub fn all(&self) -> impl Iterator<Item = Arc<dyn UdpService>> {
        self.running.lock().clone().into_iter().map(|forward| forward as _)
    }

    /// Changes nothing that runs.
    pub fn bind(&self, wanted: &[ForwardOptions]) -> Result<BoundForwards, Error> {
        let mut running = self.running.lock().clone();
        let mut take = |is_meant: &dyn Fn(&Forward) -> bool| {
            running.iter().position(|forward| is_meant(forward)).map(|place| running.remove(place))
        };
        let unchanged: Vec<_> =
            wanted.iter().map(|options| take(&|forward| forward.is_as(options))).collect();
        let mut bound = Vec::new();
        for (options, unchanged) in wanted.iter().zip(unchanged) {
            let kept = unchanged.or_else(|| take(&|forward| forward.wanted == options.listen));
            bound.push((options.clone(), kept.map_or_else(|| Forward::bind(options, &self.env), Ok)?));
        }
        Ok(BoundForwards(bound))
    }

    /// Returns the new ports, which the caller must serve.
    pub fn replace(&self, BoundForwards(bound): BoundForwards) -> Vec<Arc<dyn UdpService>> {
        let mut running = self.running.lock();
        let mut added = Vec::new();
        for (options, forward) in &bound {
            match running
                .iter()
                .position(|known| Arc::ptr_eq(known, forward))
                .map(|place| running.remove(place))
            {
                Some(_) if forward.is_as(options) => {}
                Some(_) => forward.retarget(options),
                None => added.push(forward.clone() as _),
            }
        }
        for gone in std::mem::replace(&mut *running, bound.into_iter().map(|(_, forward)| forward).collect())
        {
            gone.remove();
            gone.add_stats(&mut self.removed.lock());
        }
        added
    }

    pub fn add_removed(&self, stats: &mut Stats) {
        let removed = self.removed.lock();
        stats.wireguard_forwarded.packets += removed.wireguard_forwarded.packets;
        stats.wireguard_forwarded.bytes += removed.wireguard_forwarded.bytes;
        for row in &removed.drops {
            stats.add_drop(row.service, row.reason, row.packets);
        }
    }
}
