//! Addresses and control messages, in the kernel's layout.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};

use libc::{c_int, cmsghdr, in_addr, in_pktinfo, in6_addr, in6_pktinfo, mmsghdr, sockaddr_in, sockaddr_in6};
use relayd_common::UdpPath;

const CONTROL_HEADER: usize = size_of::<cmsghdr>().next_multiple_of(size_of::<usize>());
/// Room for an IPv6 packet info and a segment size.
const CONTROL_BYTES: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
union Name {
    v4: sockaddr_in,
    v6: sockaddr_in6,
}

/// What a message header points to, apart from the payload. Every byte of it is always initialised.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Envelope {
    control: [u8; CONTROL_BYTES],
    name: Name,
}

/// Kernel structures of integers and raw pointers alone, without padding, so any bytes are a valid one.
trait Plain: Copy {}
impl Plain for c_int {}
impl Plain for u16 {}
impl Plain for cmsghdr {}
impl Plain for in_pktinfo {}
impl Plain for in6_pktinfo {}

fn read<T: Plain>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the slice has enough bytes, and any bytes are a valid `T`.
    bytes.get(..size_of::<T>()).map(|bytes| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

fn write<T: Plain>(bytes: &mut [u8], value: T) {
    // SAFETY: the slice has enough bytes, and `T` has no padding that would leave one uninitialised.
    unsafe { bytes[..size_of::<T>()].as_mut_ptr().cast::<T>().write_unaligned(value) }
}

pub(super) fn empty_header() -> mmsghdr {
    // SAFETY: zero is valid for its integers and raw pointers.
    unsafe { std::mem::zeroed() }
}

impl Envelope {
    pub fn new() -> Self {
        // SAFETY: it holds only integers.
        unsafe { std::mem::zeroed() }
    }

    /// Points `header` at this envelope, for the kernel to fill.
    pub fn lend(&mut self, header: &mut mmsghdr) {
        self.attach(header, size_of::<Name>(), CONTROL_BYTES);
    }

    fn attach(&mut self, header: &mut mmsghdr, name_length: usize, control_length: usize) {
        header.msg_hdr.msg_name = (&raw mut self.name).cast();
        header.msg_hdr.msg_namelen = name_length as _;
        header.msg_hdr.msg_control = (&raw mut self.control).cast();
        header.msg_hdr.msg_controllen = control_length as _;
    }

    /// Where a received message came from, and its segment size if it is a train.
    #[inline]
    pub fn open(&self, header: &mmsghdr) -> (UdpPath, Option<usize>) {
        let mut local = None;
        let mut segment = None;
        let control_length: usize = header.msg_hdr.msg_controllen as _;
        let mut rest = self.control.get(..control_length).unwrap_or_default();
        while let Some(message) = read::<cmsghdr>(rest) {
            let length: usize = message.cmsg_len as _;
            let Some(data) = rest.get(CONTROL_HEADER..length) else { break };
            match (message.cmsg_level, message.cmsg_type) {
                (libc::SOL_UDP, libc::UDP_GRO) => segment = read::<c_int>(data).map(|size| size as usize),
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    local =
                        read::<in_pktinfo>(data).map(|info| IpAddr::from(info.ipi_addr.s_addr.to_ne_bytes()));
                }
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    local = read::<in6_pktinfo>(data)
                        .map(|info| Ipv6Addr::from(info.ipi6_addr.s6_addr).to_canonical());
                }
                _ => {}
            }
            rest = rest.get(length.next_multiple_of(size_of::<usize>())..).unwrap_or_default();
        }
        (UdpPath { remote: self.remote(), local }, segment)
    }

    #[inline]
    fn remote(&self) -> SocketAddr {
        // SAFETY: every byte is initialised, and both forms hold only integers.
        let (v4, v6) = unsafe { (self.name.v4, self.name.v6) };
        let port = u16::from_be(v4.sin_port);
        if c_int::from(v4.sin_family) == libc::AF_INET {
            return (v4.sin_addr.s_addr.to_ne_bytes(), port).into();
        }
        match Ipv6Addr::from(v6.sin6_addr.s6_addr).to_canonical() {
            IpAddr::V4(ip) => (ip, port).into(),
            IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into(),
        }
    }

    /// Addresses `header` to a path, for an IPv6 or an IPv4 socket, to be cut into segments if given a size.
    #[inline]
    pub fn address(&mut self, header: &mut mmsghdr, to: &UdpPath, ipv6_socket: bool, segment: Option<u16>) {
        let port = to.remote.port().to_be();
        let name_length = match to.remote {
            SocketAddr::V4(remote) if !ipv6_socket => {
                let sin_addr = raw_v4(*remote.ip());
                self.name.v4 = sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: port,
                    sin_addr,
                    sin_zero: [0; 8],
                };
                size_of::<sockaddr_in>()
            }
            remote => {
                self.name.v6 = sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: port,
                    sin6_flowinfo: 0,
                    sin6_addr: raw_v6(remote.ip()),
                    sin6_scope_id: if let SocketAddr::V6(remote) = remote { remote.scope_id() } else { 0 },
                };
                size_of::<sockaddr_in6>()
            }
        };
        let mut used = match to.local {
            None => 0,
            Some(IpAddr::V4(ip)) if !ipv6_socket => {
                let info =
                    in_pktinfo { ipi_ifindex: 0, ipi_spec_dst: raw_v4(ip), ipi_addr: in_addr { s_addr: 0 } };
                self.put(0, libc::IPPROTO_IP, libc::IP_PKTINFO, info)
            }
            Some(ip) => self.put(
                0,
                libc::IPPROTO_IPV6,
                libc::IPV6_PKTINFO,
                in6_pktinfo { ipi6_addr: raw_v6(ip), ipi6_ifindex: 0 },
            ),
        };
        if let Some(segment) = segment {
            used = self.put(used, libc::SOL_UDP, libc::UDP_SEGMENT, segment);
        }
        self.attach(header, name_length, used);
    }

    /// Writes a control message at `at`, and returns where the next one goes.
    #[inline]
    fn put<T: Plain>(&mut self, at: usize, level: c_int, kind: c_int, value: T) -> usize {
        let length = CONTROL_HEADER + size_of::<T>();
        // SAFETY: it holds only integers.
        let mut message: cmsghdr = unsafe { std::mem::zeroed() };
        message.cmsg_len = length as _;
        message.cmsg_level = level;
        message.cmsg_type = kind;
        write(&mut self.control[at..], message);
        write(&mut self.control[at + CONTROL_HEADER..], value);
        at + length.next_multiple_of(size_of::<usize>())
    }
}

fn raw_v4(ip: Ipv4Addr) -> in_addr {
    in_addr { s_addr: u32::from_ne_bytes(ip.octets()) }
}

fn raw_v6(ip: IpAddr) -> in6_addr {
    match ip {
        IpAddr::V4(ip) => in6_addr { s6_addr: ip.to_ipv6_mapped().octets() },
        IpAddr::V6(ip) => in6_addr { s6_addr: ip.octets() },
    }
}
