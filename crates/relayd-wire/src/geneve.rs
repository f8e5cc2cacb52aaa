//! The fixed Geneve header (RFC 8926) that starts every peer-relay datagram.

pub const HEADER_LEN: usize = 8;
pub const MAX_VNI: u32 = (1 << 24) - 1;
pub const PROTOCOL_DISCO: u16 = 0x7a11;
pub const PROTOCOL_WIREGUARD: u16 = 0x7a12;

const CONTROL_BIT: u8 = 0x80;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The datagram is for the relay, rather than for the other side.
    pub control: bool,
    pub protocol: u16,
    pub vni: u32,
}

impl Header {
    /// The header and what follows it. Like udprelay's `Server.handlePacket`, it ignores version and options.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(Self, &[u8])> {
        let (&[_, flags, p0, p1, v0, v1, v2, _], rest) = datagram.split_first_chunk::<HEADER_LEN>()?;
        let protocol = u16::from_be_bytes([p0, p1]);
        let vni = u32::from_be_bytes([0, v0, v1, v2]);
        Some((Self { control: flags & CONTROL_BIT != 0, protocol, vni }, rest))
    }

    pub fn to_bytes(self) -> [u8; HEADER_LEN] {
        let ([p0, p1], [_, v0, v1, v2]) = (self.protocol.to_be_bytes(), self.vni.to_be_bytes());
        [0, if self.control { CONTROL_BIT } else { 0 }, p0, p1, v0, v1, v2, 0]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_the_layout_of_rfc_8926() {
        let header = Header { control: true, protocol: PROTOCOL_DISCO, vni: 0x01_0203 };
        assert_eq!(header.to_bytes(), [0, 0x80, 0x7a, 0x11, 1, 2, 3, 0]);
        assert_eq!(Header::parse(&[0, 0x80, 0x7a, 0x11, 1, 2, 3, 0, 9]), Some((header, &[9][..])));
        assert_eq!(Header::parse(&[0; 7]), None);
    }
}
