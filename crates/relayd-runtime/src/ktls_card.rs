//! Asks a network card what it offloads, as `ethtool -k` does.

use std::io;
use std::os::fd::AsRawFd;

use socket2::{Domain, Socket, Type};

use crate::ktls_sys::checked;

// From linux/ethtool.h.
const GET_STRINGS: u32 = 0x1b;
const GET_STRING_SET_INFO: u32 = 0x37;
const GET_FEATURES: u32 = 0x3a;
const FEATURE_NAMES: u32 = 4;
const NAME_WORDS: usize = 8;
/// Each 32 features have four masks: available, requested, active and fixed.
const BLOCK_WORDS: usize = 4;
const ACTIVE: usize = 2;

/// Whether the interface both encrypts and decrypts TLS records.
pub fn card_offloads_tls(interface: &str) -> bool {
    active_features(interface).is_ok_and(|active| {
        ["tls-hw-tx-offload", "tls-hw-rx-offload"]
            .iter()
            .all(|wanted| active.iter().any(|name| name == wanted))
    })
}

fn active_features(interface: &str) -> io::Result<Vec<String>> {
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    let ask = |head: &[u32], answer_words: usize| {
        let mut words = [head, &vec![0; answer_words]].concat();
        // SAFETY: zeros are an empty name and a null pointer.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        let name = request.ifr_name.iter_mut().take(libc::IFNAMSIZ - 1);
        for (slot, byte) in name.zip(interface.bytes()) {
            *slot = byte as _;
        }
        request.ifr_ifru.ifru_data = words.as_mut_ptr().cast();
        // SAFETY: each caller below leaves room for the whole answer. A kernel's number of features is fixed.
        checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) } as isize)?;
        io::Result::Ok(words.split_off(head.len()))
    };
    let [low, high] =
        if cfg!(target_endian = "little") { [1 << FEATURE_NAMES, 0] } else { [0, 1 << FEATURE_NAMES] };
    let count = ask(&[GET_STRING_SET_INFO, 0, low, high], 1)?[0];
    let names = ask(&[GET_STRINGS, FEATURE_NAMES, count], count as usize * NAME_WORDS)?;
    let blocks = ask(&[GET_FEATURES, count.div_ceil(32)], count.div_ceil(32) as usize * BLOCK_WORDS)?;
    let is_active = |index: usize| blocks[index / 32 * BLOCK_WORDS + ACTIVE] >> (index % 32) & 1 == 1;
    let text = |name: &[u32]| {
        name.iter()
            .flat_map(|word| word.to_ne_bytes())
            .take_while(|&byte| byte != 0)
            .map(char::from)
            .collect()
    };
    Ok(names
        .chunks(NAME_WORDS)
        .enumerate()
        .filter(|(at, _)| is_active(*at))
        .map(|(_, name)| text(name))
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_features_of_loopback() {
        assert!(active_features("lo").unwrap().iter().any(|name| name == "loopback"));
        assert!(!card_offloads_tls("lo"));
        assert!(active_features("no such interface at all").is_err());
    }
}
