//! STUN binding requests and their replies (RFC 5389 and RFC 8489).

use std::net::{IpAddr, SocketAddr};

/// The largest STUN request.
pub const STUN_REQUEST_BYTES: usize = 2 << 10;
/// Unknown attributes that a STUN error lists.
const STUN_UNKNOWN_ATTRIBUTES: usize = 8;

const HEADER_LEN: usize = 20;
const COOKIE: [u8; 4] = [0x21, 0x12, 0xa4, 0x42];

const BINDING_REQUEST: u16 = 0x0001;
const BINDING_SUCCESS: u16 = 0x0101;
const BINDING_ERROR: u16 = 0x0111;

const CHANGE_REQUEST: u16 = 0x0003;
const MESSAGE_INTEGRITY: u16 = 0x0008;
const ERROR_CODE: u16 = 0x0009;
const UNKNOWN_ATTRIBUTES: u16 = 0x000a;
const MESSAGE_INTEGRITY_SHA256: u16 = 0x001c;
const XOR_MAPPED_ADDRESS: u16 = 0x0020;
const SOFTWARE: u16 = 0x8022;
const FINGERPRINT: u16 = 0x8028;
const FINGERPRINT_LEN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseError {
    Malformed,
    /// STUN, but something that gets no reply. Answering a reply could start a loop.
    NotBindingRequest,
    WrongFingerprint,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BindingRequest {
    /// The cookie and the transaction ID, which are also the mask for the address.
    id: [u8; 16],
    fingerprinted: bool,
    /// Types of the attributes that must be understood and are not, as an error lists them.
    unknown: Vec<u8>,
}

impl BindingRequest {
    pub fn parse(datagram: &[u8]) -> Result<Self, ParseError> {
        let (&[t0, t1, l0, l1, id @ ..], mut rest) =
            datagram.split_first_chunk::<HEADER_LEN>().ok_or(ParseError::Malformed)?;
        if t0 >> 6 != 0 || !id.starts_with(&COOKIE) || usize::from(u16::from_be_bytes([l0, l1])) != rest.len()
        {
            return Err(ParseError::Malformed);
        }
        if u16::from_be_bytes([t0, t1]) != BINDING_REQUEST {
            return Err(ParseError::NotBindingRequest);
        }
        let mut request = Self { id, fingerprinted: false, unknown: Vec::new() };
        // Whatever follows an integrity attribute is ignored, but for the fingerprint.
        let mut signed = false;
        while !rest.is_empty() {
            let before = &datagram[..datagram.len() - rest.len()];
            let (kind, value) = take_attribute(&mut rest).ok_or(ParseError::Malformed)?;
            match kind {
                FINGERPRINT if rest.is_empty() && value == fingerprint(before) => {
                    request.fingerprinted = true
                }
                FINGERPRINT => return Err(ParseError::WrongFingerprint),
                MESSAGE_INTEGRITY | MESSAGE_INTEGRITY_SHA256 => signed = true,
                _ if signed || may_ignore(kind, value) => {}
                _ if request.unknown.len() < 2 * STUN_UNKNOWN_ATTRIBUTES => {
                    request.unknown.extend(kind.to_be_bytes())
                }
                _ => {}
            }
        }
        Ok(request)
    }

    /// Appends the reply for a request that came from `client`: its address, or error 420.
    pub fn reply(&self, client: SocketAddr, out: &mut Vec<u8>) {
        let start = out.len();
        let kind = if self.unknown.is_empty() { BINDING_SUCCESS } else { BINDING_ERROR };
        out.extend(kind.to_be_bytes().into_iter().chain([0, 0]).chain(self.id));
        if self.unknown.is_empty() {
            match client.ip().to_canonical() {
                IpAddr::V4(ip) => self.put_address(1, &ip.octets(), client.port(), out),
                IpAddr::V6(ip) => self.put_address(2, &ip.octets(), client.port(), out),
            }
        } else {
            // No reason phrase: a reply should not be much larger than its request.
            put_attribute(ERROR_CODE, &[0, 0, 4, 20], out);
            put_attribute(UNKNOWN_ATTRIBUTES, &self.unknown, out);
        }
        let length = out.len() - start - HEADER_LEN + if self.fingerprinted { FINGERPRINT_LEN } else { 0 };
        out[start + 2..start + 4].copy_from_slice(&(length as u16).to_be_bytes());
        if self.fingerprinted {
            put_attribute(FINGERPRINT, &fingerprint(&out[start..]), out);
        }
    }

    fn put_address(&self, family: u8, ip: &[u8], port: u16, out: &mut Vec<u8>) {
        let mut value = [0; 20];
        let [p0, p1] = port.to_be_bytes();
        value[..4].copy_from_slice(&[0, family, p0 ^ COOKIE[0], p1 ^ COOKIE[1]]);
        for ((masked, byte), mask) in value[4..].iter_mut().zip(ip).zip(self.id) {
            *masked = byte ^ mask;
        }
        put_attribute(XOR_MAPPED_ADDRESS, &value[..4 + ip.len()], out);
    }
}

pub type TransactionId = [u8; 12];

/// A request that Tailscale's servers answer too: `stun.ParseBindingRequest` wants this software name and a
/// fingerprint.
pub fn binding_request(id: TransactionId) -> Vec<u8> {
    request_from(b"tailnode", id)
}

/// The least that a request to the peer relay's port must have. No reply is as long, so that port amplifies nothing.
pub const PADDED_LEN: usize = 128;

/// A request that the peer relay's port answers.
pub fn padded_request(id: TransactionId) -> Vec<u8> {
    request_from(format!("{:PADDED_LEN$}", "relayd doctor").as_bytes(), id)
}

fn request_from(software: &[u8], id: TransactionId) -> Vec<u8> {
    let mut out = [&BINDING_REQUEST.to_be_bytes()[..], &[0, 0], &COOKIE, &id].concat();
    put_attribute(SOFTWARE, software, &mut out);
    let length = out.len() - HEADER_LEN + FINGERPRINT_LEN;
    out[2..4].copy_from_slice(&(length as u16).to_be_bytes());
    put_attribute(FINGERPRINT, &fingerprint(&out), &mut out);
    out
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BindingResponse {
    pub id: TransactionId,
    /// Where the server saw the request come from.
    pub mapped: SocketAddr,
}

impl BindingResponse {
    /// `None` for anything but a success with an `XOR-MAPPED-ADDRESS`.
    pub fn parse(datagram: &[u8]) -> Option<Self> {
        let (&[t0, t1, l0, l1, mask @ ..], rest) = datagram.split_first_chunk::<HEADER_LEN>()?;
        if u16::from_be_bytes([t0, t1]) != BINDING_SUCCESS {
            return None;
        }
        let id = mask.strip_prefix(&COOKIE)?.try_into().ok()?;
        let mut rest = rest.get(..usize::from(u16::from_be_bytes([l0, l1])))?;
        let mut attributes = std::iter::from_fn(|| take_attribute(&mut rest));
        let (_, value) = attributes.find(|&(kind, _)| kind == XOR_MAPPED_ADDRESS)?;
        let (&[_, family, p0, p1], masked) = value.split_first_chunk()?;
        let ip = match (family, masked.len()) {
            (1, 4) => IpAddr::from(std::array::from_fn::<u8, 4, _>(|at| masked[at] ^ mask[at])),
            (2, 16) => IpAddr::from(std::array::from_fn::<u8, 16, _>(|at| masked[at] ^ mask[at])),
            _ => return None,
        };
        let port = u16::from_be_bytes([p0 ^ COOKIE[0], p1 ^ COOKIE[1]]);
        Some(Self { id, mapped: SocketAddr::new(ip.to_canonical(), port) })
    }
}

/// Optional attributes, those of RFC 8489 and of ICE, and a request to change nothing.
fn may_ignore(kind: u16, value: &[u8]) -> bool {
    matches!(kind, 0x8000..|0x01| 0x06 | 0x09 | 0x0a | 0x14 | 0x15 | 0x1d | 0x1e | 0x20 | 0x24 | 0x25)
        || (kind == CHANGE_REQUEST && value == [0; 4])
}

fn take_attribute<'a>(bytes: &mut &'a [u8]) -> Option<(u16, &'a [u8])> {
    let (&[t0, t1, l0, l1], rest) = bytes.split_first_chunk()?;
    let length = usize::from(u16::from_be_bytes([l0, l1]));
    let (padded, rest) = rest.split_at_checked(length.next_multiple_of(4))?;
    *bytes = rest;
    Some((u16::from_be_bytes([t0, t1]), padded.get(..length)?))
}

fn put_attribute(kind: u16, value: &[u8], out: &mut Vec<u8>) {
    out.extend(kind.to_be_bytes());
    out.extend((value.len() as u16).to_be_bytes());
    out.extend(value);
    out.resize(out.len() + value.len().next_multiple_of(4) - value.len(), 0);
}

fn fingerprint(message: &[u8]) -> [u8; 4] {
    (crc32fast::hash(message) ^ u32::from_be_bytes(*b"STUN")).to_be_bytes()
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn requests_and_responses() {
        let (client, request) = ("[2001:db8::7]:4242".parse().unwrap(), binding_request([7; 12]));
        let bare = [&[0, 1, 0, 8][..], &COOKIE, &[7; 12], &[0, 3, 0, 4, 0, 0, 0, 0]].concat();
        let mut response = Vec::new();
        BindingRequest::parse(&request).unwrap().reply(client, &mut response);
        relayd_fuzz::bytes(&[&request, &bare, &response], |datagram| {
            let Ok(request) = BindingRequest::parse(datagram) else {
                return assert!(
                    BindingResponse::parse(datagram).is_none_or(|found| found.id == datagram[8..20])
                );
            };
            let mut reply = Vec::new();
            request.reply(client, &mut reply);
            assert!(reply.len() < PADDED_LEN);
            assert!(reply.len() <= datagram.len() + 32 && BindingRequest::parse(&reply).is_err());
            assert_eq!(
                BindingResponse::parse(&reply).map(|it| it.mapped),
                request.unknown.is_empty().then_some(client)
            );
        });
    }
}
