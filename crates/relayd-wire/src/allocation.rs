//! The disco messages with which a client asks for a peer-relay endpoint, and is given one.
//! Upstream they are `disco.AllocateUDPRelayEndpointRequest` and `disco.AllocateUDPRelayEndpointResponse`.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use crate::key::{DiscoKey, KEY_LEN, NodeKey};

const REQUEST: u8 = 8;
const RESPONSE: u8 = 9;
const REQUEST_LEN: usize = 2 + 2 * KEY_LEN + 4;

/// The generation of a response that relayd sends to the side which did not ask.
pub const UNASKED: u32 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    pub clients: [DiscoKey; 2],
    /// The client's number for this request, which the response repeats.
    pub generation: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Response {
    pub generation: u32,
    pub server: DiscoKey,
    pub clients: [DiscoKey; 2],
    pub lamport_id: u64,
    pub vni: u32,
    pub bind_lifetime: Duration,
    pub steady_state_lifetime: Duration,
    pub addresses: Vec<SocketAddr>,
}

struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn of(message: &'a [u8], kind: u8) -> Option<Self> {
        message.strip_prefix(&[kind, 0]).map(Self)
    }

    fn next<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn key(&mut self) -> Option<DiscoKey> {
        self.next().map(DiscoKey::from_bytes)
    }

    fn duration(&mut self) -> Option<Duration> {
        self.next().map(u64::from_be_bytes).map(Duration::from_nanos)
    }

    fn address(&mut self) -> Option<SocketAddr> {
        Some(SocketAddr::new(
            Ipv6Addr::from(self.next::<16>()?).to_canonical(),
            u16::from_be_bytes(self.next()?),
        ))
    }
}

impl Request {
    /// Reads an opened box. Later versions may add to the end.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut fields = Fields::of(message, REQUEST)?;
        Some(Self { clients: [fields.key()?, fields.key()?], generation: u32::from_be_bytes(fields.next()?) })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let [a, b] = &self.clients;
        [&[REQUEST, 0][..], a.as_bytes(), b.as_bytes(), &self.generation.to_be_bytes()].concat()
    }

    /// With relayd's addition at the end: the node key of the other side.
    pub fn to_bytes_naming(&self, peer: &NodeKey) -> Vec<u8> {
        [&self.to_bytes()[..], peer.as_bytes()].concat()
    }

    pub fn named_peer(message: &[u8]) -> Option<NodeKey> {
        message.get(REQUEST_LEN..)?.first_chunk().copied().map(NodeKey::from_bytes)
    }
}

impl Response {
    /// Reads an opened box.
    pub fn parse(message: &[u8]) -> Option<Self> {
        let mut fields = Fields::of(message, RESPONSE)?;
        Some(Self {
            generation: u32::from_be_bytes(fields.next()?),
            server: fields.key()?,
            clients: [fields.key()?, fields.key()?],
            lamport_id: u64::from_be_bytes(fields.next()?),
            vni: u32::from_be_bytes(fields.next()?),
            bind_lifetime: fields.duration()?,
            steady_state_lifetime: fields.duration()?,
            addresses: std::iter::from_fn(|| fields.address()).collect(),
        })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![RESPONSE, 0];
        bytes.extend(self.generation.to_be_bytes());
        bytes.extend([self.server, self.clients[0], self.clients[1]].iter().flat_map(DiscoKey::as_bytes));
        bytes.extend(self.lamport_id.to_be_bytes());
        bytes.extend(self.vni.to_be_bytes());
        for lifetime in [self.bind_lifetime, self.steady_state_lifetime] {
            bytes.extend((lifetime.as_nanos() as u64).to_be_bytes());
        }
        for address in &self.addresses {
            let ip = match address.ip() {
                IpAddr::V4(ip) => ip.to_ipv6_mapped(),
                IpAddr::V6(ip) => ip,
            };
            bytes.extend(ip.octets());
            bytes.extend(address.port().to_be_bytes());
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn whatever_parses_is_written_back_the_same(body in prop::collection::vec(any::<u8>(), 0..200)) {
            let [request, response] = [REQUEST, RESPONSE].map(|kind| [&[kind, 0], &body[..]].concat());
            let written = Request::parse(&request).map(|parsed| parsed.to_bytes());
            prop_assert_eq!(written.as_deref(), request.get(..70));
            let whole = response.len().checked_sub(130).map(|rest| &response[..130 + rest / 18 * 18]);
            let written = Response::parse(&response).map(|parsed| parsed.to_bytes());
            prop_assert_eq!(written.as_deref(), whole);
            prop_assert!(Request::parse(&response).is_none());
        }
    }
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn requests_and_responses() {
        let [request, response] = [REQUEST, RESPONSE].map(|kind| [&[kind, 0][..], &[7; 170]].concat());
        relayd_fuzz::bytes(&[&request, &response], |message| {
            let parsed = Request::parse(message).map(|request| match Request::named_peer(message) {
                Some(peer) => request.to_bytes_naming(&peer),
                None => request.to_bytes(),
            });
            let written = parsed.or_else(|| Some(Response::parse(message)?.to_bytes()));
            assert!(written.is_none_or(|written| message.starts_with(&written)));
        });
    }
}
