//! Answers STUN, within a limit for each address.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use relayd_common::limits::udp::STUN_REPLIES;
use relayd_common::{Bucket, Moment};
use relayd_wire::stun::{BindingRequest, ParseError};

/// Buckets that all STUN clients are hashed into.
const STUN_BUCKETS: usize = 8192;

relayd_common::reasons! {
    /// Why a datagram on the STUN port got no reply.
    pub enum StunDrop {
        Malformed = "malformed",
        NotBindingRequest = "not_binding_request",
        BadFingerprint = "bad_fingerprint",
        RateLimited = "rate_limited",
    }
}

/// All shards share one, because the ports of one address are spread over them.
pub struct StunServer {
    /// A fixed table cannot be filled, and the secret seed keeps anyone from aiming at another's bucket.
    buckets: Box<[Mutex<Bucket>]>,
    seed: RandomState,
}

impl Default for StunServer {
    fn default() -> Self {
        Self { buckets: (0..STUN_BUCKETS).map(|_| Mutex::default()).collect(), seed: RandomState::new() }
    }
}

impl StunServer {
    /// Appends the reply to `out`.
    pub fn answer(
        &self,
        from: SocketAddr,
        datagram: &[u8],
        now: Moment,
        out: &mut Vec<u8>,
    ) -> Result<(), StunDrop> {
        let request = BindingRequest::parse(datagram).map_err(|error| match error {
            ParseError::Malformed => StunDrop::Malformed,
            ParseError::NotBindingRequest => StunDrop::NotBindingRequest,
            ParseError::WrongFingerprint => StunDrop::BadFingerprint,
        })?;
        if !self.bucket(from.ip()).lock().take(STUN_REPLIES, now) {
            return Err(StunDrop::RateLimited);
        }
        request.reply(from, out);
        Ok(())
    }

    fn bucket(&self, ip: IpAddr) -> &Mutex<Bucket> {
        let hash = match ip {
            IpAddr::V4(ip) => self.seed.hash_one(ip.to_bits()),
            // One link has a whole /64.
            IpAddr::V6(ip) => self.seed.hash_one(ip.to_bits() >> 64),
        };
        &self.buckets[hash as usize % STUN_BUCKETS]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn limits_an_address_or_a_link_and_no_other() {
        let server = StunServer::default();
        let answered = |count: u16, millis: u64, from: &dyn Fn(u16) -> String| {
            let request = b"\0\x01\0\0\x21\x12\xa4\x42transaction!";
            let now = Moment::from_micros(millis * 1000);
            (0..count)
                .filter(|&n| server.answer(from(n).parse().unwrap(), request, now, &mut Vec::new()).is_ok())
                .count()
        };
        assert_eq!(answered(5000, 0, &|n| format!("192.0.2.1:{n}")), 4000);
        assert_eq!(answered(5000, 500, &|n| format!("192.0.2.1:{n}")), 1000);
        // A few may share the empty bucket.
        assert!(answered(200, 500, &|n| format!("198.51.100.{n}:1")) > 190);
        assert_eq!(answered(5000, 60_000, &|n| format!("[2001:db8::{n:x}]:1")), 4000);
    }
}
