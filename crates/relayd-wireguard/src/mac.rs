use blake2::digest::consts::U16;
use blake2::digest::{KeyInit, Mac};
use blake2::{Blake2s256, Blake2sMac, Digest};
use relayd_wire::key::KEY_LEN;
use relayd_wire::wireguard::{MAC_LEN, split_mac1};

/// Recognises the handshake messages that are meant for one public key. Whoever knows that key can make one.
pub struct Mac1([u8; 32]);

impl Mac1 {
    /// Derives the key as wireguard-go's `CookieChecker.Init` does.
    pub fn of(public_key: &[u8; KEY_LEN]) -> Self {
        Self(Blake2s256::new().chain_update(b"mac1----").chain_update(public_key).finalize().into())
    }

    /// The check of wireguard-go's `CheckMAC1`. A client that uses the reserved bytes sets them after the MAC.
    pub fn matches(&self, datagram: &[u8]) -> bool {
        let Some(([kind, _, _, _, rest @ ..], mac)) = split_mac1(datagram) else { return false };
        self.over(&[*kind, 0, 0, 0]).chain_update(rest).verify_slice(mac).is_ok()
    }

    /// Makes what looks to a relay like a handshake message, for load and tests. `start` is its first words.
    pub fn imitate(&self, start: &[u32], length: usize) -> Vec<u8> {
        let mut datagram: Vec<u8> = start.iter().flat_map(|word| word.to_le_bytes()).collect();
        datagram.resize(length.saturating_sub(2 * MAC_LEN), 0);
        datagram.extend(self.over(&datagram).finalize().into_bytes());
        datagram.resize(length, 0);
        datagram
    }

    fn over(&self, covered: &[u8]) -> Blake2sMac<U16> {
        Mac::chain_update(<Blake2sMac<U16> as KeyInit>::new((&self.0).into()), covered)
    }
}
