//! Test packets: a sequence number, a timestamp, a checksum of both, and a body that the checksum selects.

use std::sync::LazyLock;

use relayd_wire::derp::MAX_PACKET_LEN;

pub(crate) const STAMP_LEN: usize = 24;

/// Bodies start at one of this many places in the noise, so that it stays in the CPU's cache.
const OFFSETS: usize = 1021;

static NOISE: LazyLock<Vec<u8>> =
    LazyLock::new(|| rand::random_iter().take(OFFSETS + MAX_PACKET_LEN).collect());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub sequence: u64,
    /// Nanoseconds into the run.
    pub sent_at: u64,
}

/// One flow's packets. The salt makes another flow's packets fail the check.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Payloads {
    size: usize,
    salt: u64,
    noise: &'static [u8],
}

impl Payloads {
    pub fn new(size: usize) -> Self {
        Self { size, salt: rand::random(), noise: &NOISE }
    }

    /// The packet, in two parts.
    #[inline]
    pub fn make(&self, stamp: Stamp) -> ([u8; STAMP_LEN], &'static [u8]) {
        // An odd factor loses no bit, so a change to either field changes the check.
        let check = stamp.sequence.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ stamp.sent_at ^ self.salt;
        let mut head = [0; STAMP_LEN];
        head.copy_from_slice([stamp.sequence, stamp.sent_at, check].map(u64::to_le_bytes).as_flattened());
        (head, &self.noise[(check % OFFSETS as u64) as usize..][..self.size - STAMP_LEN])
    }

    /// `None` unless every byte is right.
    #[inline]
    pub fn check(&self, packet: &[u8]) -> Option<Stamp> {
        let (head, body) = packet.split_first_chunk::<STAMP_LEN>()?;
        let [sequence, sent_at, _] = head.as_chunks().0 else { return None };
        let stamp = Stamp { sequence: u64::from_le_bytes(*sequence), sent_at: u64::from_le_bytes(*sent_at) };
        (self.make(stamp) == (*head, body)).then_some(stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_change_to_a_packet_shows() {
        let (payloads, stamp) = (Payloads::new(100), Stamp { sequence: 7, sent_at: 9 });
        let (head, body) = payloads.make(stamp);
        let packet = [&head, body].concat();
        assert_eq!(payloads.check(&packet), Some(stamp));
        assert_eq!(Payloads::new(100).check(&packet), None);
        assert_eq!(payloads.check(&[&packet[..], &[0]].concat()), None);
        for bit in 0..packet.len() * 8 {
            let mut changed = packet.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_eq!((payloads.check(&changed), payloads.check(&packet[..bit / 8])), (None, None));
        }
    }
}
