//! STUN, Geneve and disco against published vectors and arbitrary bytes.
#![cfg(test)]

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_wire::disco::{self, Handshake, Step};
use relayd_wire::geneve::{Header, MAX_VNI};
use relayd_wire::key::DiscoKey;
use relayd_wire::stun::{BindingRequest, ParseError};

const ID: &str = "2112a442b7e7a701bc34d686fa87dfae";

/// The sample request of RFC 5769, section 2.1.
fn sample_request() -> Vec<u8> {
    let attributes = "802200105354554e207465737420636c69656e74002400046e0001ff80290008932ff9b151263b36\
        000600096576746a3a68367659202020000800149aeaa70cbfd8cb56781ef2b5b2d3f249c1b571a280280004e57a3bcf";
    hex::decode(format!("00010058{ID}{attributes}")).unwrap()
}

fn request(attributes: &str) -> Vec<u8> {
    hex::decode(format!("0001{:04x}{ID}{attributes}", attributes.len() / 2)).unwrap()
}

fn reply(request: &[u8], client: &str) -> String {
    let mut out = Vec::new();
    BindingRequest::parse(request).unwrap().reply(client.parse().unwrap(), &mut out);
    hex::encode(out)
}

#[test]
fn stun_masks_addresses_as_in_rfc_5769() {
    let v4 = format!("0101000c{ID}002000080001a147e112a643");
    assert_eq!(reply(&request(""), "192.0.2.1:32853"), v4);
    assert_eq!(reply(&request(""), "[::ffff:192.0.2.1]:32853"), v4);
    assert_eq!(
        reply(&request(""), "[2001:db8:1234:5678:11:2233:4455:6677]:32853"),
        format!("01010018{ID}002000140002a1470113a9faa5d3f179bc25f4b5bed2b9d9")
    );
}

#[test]
fn stun_checks_a_fingerprint_and_returns_one() {
    let answer = hex::decode(reply(&sample_request(), "192.0.2.1:32853")).unwrap();
    assert_eq!(hex::encode(&answer[..36]), format!("01010014{ID}002000080001a147e112a64380280004"));
    assert_eq!(answer[36..], (crc32fast::hash(&answer[..32]) ^ 0x5354_554e).to_be_bytes());
    let mut damaged = sample_request();
    damaged[30] ^= 1;
    assert_eq!(BindingRequest::parse(&damaged), Err(ParseError::WrongFingerprint));
    assert_eq!(BindingRequest::parse(&answer), Err(ParseError::NotBindingRequest));
}

#[test]
fn stun_names_what_it_must_understand_and_does_not() {
    let error = format!("01110010{ID}0009000400000414000a000200030000");
    assert_eq!(reply(&request("0003000400000006"), "192.0.2.1:1"), error);
    for harmless in ["0003000400000000", "c0de000101000000"] {
        assert!(reply(&request(harmless), "192.0.2.1:1").starts_with("0101"));
    }
}

#[test]
fn stun_refuses_every_truncation() {
    let whole = sample_request();
    assert!((0..whole.len()).all(|cut| BindingRequest::parse(&whole[..cut]) == Err(ParseError::Malformed)));
    assert_eq!(BindingRequest::parse(&request("8022000801020304")), Err(ParseError::Malformed));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn stun_replies_are_whole_and_small(attributes in vec((0..0x30u16, 0..9usize, 0..9u16), 0..20), honest: bool) {
        let encode = |&(kind, length, claimed): &(u16, usize, u16)| {
            let claimed = if honest { length as u16 } else { claimed };
            format!("{kind:04x}{claimed:04x}{}", "00".repeat(length.next_multiple_of(4)))
        };
        let request = request(&attributes.iter().map(encode).collect::<String>());
        let parsed = BindingRequest::parse(&request);
        prop_assert!(parsed.is_ok() || !honest);
        if let Ok(parsed) = parsed {
            let mut out = Vec::new();
            parsed.reply("[2001:db8::1]:9".parse().unwrap(), &mut out);
            prop_assert_eq!(usize::from(u16::from_be_bytes([out[2], out[3]])) + 20, out.len());
            prop_assert!(out.len() % 4 == 0 && out.len() <= request.len() + 24);
        }
    }

    #[test]
    fn geneve_headers_round_trip(control: bool, protocol: u16, vni in 0..=MAX_VNI) {
        let header = Header { control, protocol, vni };
        prop_assert_eq!(Header::parse(&header.to_bytes()).unwrap().0, header);
    }

    #[test]
    fn handshakes_round_trip_and_need_every_byte(vni: u32, generation: u32, key: [u8; 32], challenge: [u8; 32]) {
        let message = Handshake { step: Step::Answer, vni, generation, remote: DiscoKey::from_bytes(key), challenge };
        let bytes = message.to_bytes();
        prop_assert_eq!((bytes.len(), &bytes[..2]), (74, &[6, 0][..]));
        prop_assert_eq!(Handshake::parse(&[&bytes[..], b"later"].concat()), Some(message));
        prop_assert!((0..bytes.len()).all(|cut| Handshake::parse(&bytes[..cut]).is_none()));
    }

    #[test]
    fn disco_needs_the_magic_a_key_and_a_nonce(magic: bool, rest in vec(any::<u8>(), 0..100)) {
        let packet = [if magic { "TS💬" } else { "TS💭" }.as_bytes(), &rest].concat();
        prop_assert_eq!(disco::looks_like_disco(&packet), magic && rest.len() >= 56);
        prop_assert_eq!(disco::split(&packet).is_some(), disco::looks_like_disco(&packet));
    }
}
