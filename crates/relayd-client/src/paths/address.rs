use std::net::SocketAddr;

use relayd_wire::geneve::{Header, PROTOCOL_DISCO, PROTOCOL_WIREGUARD};

/// An endpoint, at one of its addresses, like magicsock's `epAddr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EndpointAddr {
    pub address: SocketAddr,
    pub vni: u32,
}

impl EndpointAddr {
    pub fn datagram(self, payload: &[u8]) -> Vec<u8> {
        self.wrap(PROTOCOL_WIREGUARD, payload)
    }

    pub fn probe(self, message: &[u8]) -> Vec<u8> {
        self.wrap(PROTOCOL_DISCO, message)
    }

    fn wrap(self, protocol: u16, body: &[u8]) -> Vec<u8> {
        [&Header { control: false, protocol, vni: self.vni }.to_bytes()[..], body].concat()
    }
}
