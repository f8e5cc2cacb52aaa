//! The asking side of STUN.
#![cfg(test)]

use std::net::{IpAddr, SocketAddr};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use relayd_wire::stun::{BindingRequest, BindingResponse, binding_request};

/// The sample response of RFC 5769, section 2.2.
#[test]
fn reads_the_published_response() {
    let sample = "0101003c2112a442b7e7a701bc34d686fa87dfae8022000b7465737420766563746f7220\
        002000080001a147e112a643000800142b91f599fd9e90c38c7489f92af9ba53f06be7d780280004c07d4c96";
    let response = BindingResponse::parse(&hex::decode(sample).unwrap()).unwrap();
    assert_eq!(response.mapped.to_string(), "192.0.2.1:32853");
    assert_eq!(hex::encode(response.id), "b7e7a701bc34d686fa87dfae");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_response_is_read_whole_or_not_at_all(id: [u8; 12], ip: IpAddr, port: u16, at: usize, byte: u8) {
        let (mapped, mut reply) = (SocketAddr::new(ip.to_canonical(), port), Vec::new());
        BindingRequest::parse(&binding_request(id)).unwrap().reply(mapped, &mut reply);
        prop_assert_eq!(BindingResponse::parse(&reply), Some(BindingResponse { id, mapped }));
        let at = at % reply.len();
        prop_assert_eq!(BindingResponse::parse(&reply[..at]), None);
        reply[at] = byte;
        BindingResponse::parse(&reply);
    }
}
