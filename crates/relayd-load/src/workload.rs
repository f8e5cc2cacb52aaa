use std::time::Duration;

use relayd_common::limits::load::MAX_DURATION;

use crate::Error;
use crate::payload::STAMP_LEN;

/// Pairs of clients in one run.
const MAX_PAIRS: usize = 10_000;
/// Packets in one write.
const MAX_BURST: usize = 64;

/// What to send. In each pair one client sends and the other receives.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub pairs: usize,
    /// Payload bytes in a packet.
    pub size: usize,
    /// The most packets that a client sends at once.
    pub burst: usize,
    pub pace: Pace,
    pub duration: Duration,
    /// Adds a pair that sends a small packet now and then, to show the delay that a light user sees.
    pub probe: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pace {
    /// Each pair keeps this many packets in flight.
    Window(u64),
    /// Senders wait for nothing but their sockets.
    Flood,
    /// All pairs together offer this many payload bits a second, whatever arrives.
    Rate(u64),
}

impl Workload {
    pub(crate) fn check(&self, max_size: usize) -> Result<(), Error> {
        let pace = match self.pace {
            Pace::Window(packets) => Some(("the window", packets.into(), 1, u64::MAX.into())),
            Pace::Rate(bits) => Some(("the rate in bits a second", bits.into(), 1, u64::MAX.into())),
            Pace::Flood => None,
        };
        let bounds = [
            ("the number of pairs", self.pairs as u128, 1, MAX_PAIRS as u128),
            ("the packet size", self.size as u128, STAMP_LEN as u128, max_size as u128),
            ("the burst", self.burst as u128, 1, MAX_BURST as u128),
            ("the duration in milliseconds", self.duration.as_millis(), 1, MAX_DURATION.as_millis()),
        ];
        match bounds.into_iter().chain(pace).find(|(_, value, least, most)| value < least || value > most) {
            Some((name, value, least, most)) => Err(Error::Workload { name, value, least, most }),
            None => Ok(()),
        }
    }
}
