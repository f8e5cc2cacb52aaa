//! The parts of WireGuard's messages that are not encrypted.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::key::KEY_LEN;

pub const MAC_LEN: usize = 16;
/// The type and the receiver's index, which all data messages of one session and direction share.
pub const DATA_PREFIX_LEN: usize = 8;

/// Each side picks the index under which it receives a session's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    Initiation { sender: u32 },
    Response { sender: u32, receiver: u32 },
    CookieReply { receiver: u32 },
    Data { receiver: u32 },
}

impl Message {
    /// `None` unless the type and the length are WireGuard's. WARP clients use the three reserved bytes.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let ([kind, first, second], _) = datagram.as_chunks().0.split_first_chunk()?;
        let first = u32::from_le_bytes(*first);
        let second = u32::from_le_bytes(*second);
        match (kind[0], datagram.len()) {
            (1, 148) => Some(Self::Initiation { sender: first }),
            (2, 92) => Some(Self::Response { sender: first, receiver: second }),
            (3, 64) => Some(Self::CookieReply { receiver: first }),
            (4, 32..) => Some(Self::Data { receiver: first }),
            _ => None,
        }
    }
}

/// The receiver's index and the counter of a data message. A sender numbers its messages without a gap.
#[inline]
pub fn counter(datagram: &[u8]) -> Option<(u32, u64)> {
    let Message::Data { receiver } = Message::parse(datagram)? else { return None };
    Some((receiver, u64::from_le_bytes(*datagram[DATA_PREFIX_LEN..].first_chunk()?)))
}

/// The bytes of an initiation or a response that its MAC1 covers, and that MAC.
pub fn split_mac1(datagram: &[u8]) -> Option<(&[u8], &[u8; MAC_LEN])> {
    datagram.split_last_chunk::<MAC_LEN>()?.0.split_last_chunk()
}

/// Reads a public key as `wg` prints it. The error never repeats the text, which may be a private key.
pub fn parse_key(text: &str) -> Result<[u8; KEY_LEN], String> {
    let text = text.trim();
    let problem = match BASE64_STANDARD.decode(text).map(<[u8; KEY_LEN]>::try_from) {
        Ok(Ok(key)) => return Ok(key),
        _ if text.rsplit(':').next().is_some_and(|digits| digits.len() == 2 * KEY_LEN) => {
            "it looks hexadecimal".into()
        }
        Ok(Err(bytes)) => format!("it has {} bytes", bytes.len()),
        Err(_) => "it is not base64".into(),
    };
    Err(format!(
        "{problem}. A WireGuard key is 32 bytes in 44 characters of base64, as `wg pubkey` prints it."
    ))
}

pub fn key_text(key: &[u8; KEY_LEN]) -> String {
    BASE64_STANDARD.encode(key)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_wrong_key_is_explained() {
        assert_eq!(parse_key(&format!(" {}\r\n", key_text(&[7; 32]))), Ok([7; 32]));
        for (text, cause) in
            [("ab".repeat(32), "hexadecimal"), ("AAAA".into(), "3 bytes"), ("é".into(), "not base64")]
        {
            assert!(parse_key(&text).unwrap_err().contains(cause), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

        #[test]
        fn only_the_four_shapes_parse(kind in 0..6u8, reserved in 0..2u8, length in prop_oneof![0..40usize, Just(64), Just(92), Just(148)]) {
            let mut datagram = vec![kind, 0, reserved, 0, 9, 0, 0, 0, 5, 0, 0, 0];
            datagram.resize(length, 0);
            let expected = match (kind, length) {
                (1, 148) => Some(Message::Initiation { sender: 9 }),
                (2, 92) => Some(Message::Response { sender: 9, receiver: 5 }),
                (3, 64) => Some(Message::CookieReply { receiver: 9 }),
                (4, 32..) => Some(Message::Data { receiver: 9 }),
                _ => None,
            };
            prop_assert_eq!(Message::parse(&datagram), expected);
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn keys() {
        relayd_fuzz::text(&[&key_text(&[7; KEY_LEN]), &"ab".repeat(KEY_LEN)], |text| {
            assert!(parse_key(text).ok().is_none_or(|key| key_text(&key) == text.trim()));
        });
    }
}
