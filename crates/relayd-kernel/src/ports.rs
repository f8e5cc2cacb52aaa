//! The ports that the program looks at.

use aya::maps::{Array, MapData, MapError};
use relayd_sessions::Match;

use crate::abi::framing;

/// An array's elements take 8 bytes at least, so each holds the framings of 8 ports.
const PORTS_PER_WORD: u32 = 8;
pub(crate) const WORDS: u32 = (1 << u16::BITS) / PORTS_PER_WORD;

pub(crate) struct Ports(pub Array<MapData, u64>);

impl Ports {
    /// With `None` the program leaves the port's datagrams alone.
    pub fn set(&mut self, port: u16, matches: Option<Match>) -> Result<(), MapError> {
        let place = u32::from(port) / PORTS_PER_WORD;
        let mut framings = self.0.get(&place, 0)?.to_le_bytes();
        framings[usize::from(port) % framings.len()] = matches.map_or(0, framing);
        self.0.set(place, u64::from_le_bytes(framings), 0)
    }
}
