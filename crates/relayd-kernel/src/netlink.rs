//! Asks the kernel for interfaces and routes. It answers within the system call, so nothing here waits.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, SocketAddr};

use netlink_packet_core::{NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteMessage, RouteMetric, RouteType, RouteVia,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// An Ethernet interface that is up. Loopback is none.
#[derive(Clone)]
pub(crate) struct Interface {
    pub name: String,
    pub mtu: u32,
}

/// The way out to one address.
pub(crate) struct Exit {
    pub interface: u32,
    pub next_hop: IpAddr,
    /// The route's own, or what path MTU discovery has found.
    pub mtu: Option<u32>,
}

pub(crate) struct Netlink(Socket);

fn open(groups: i32) -> io::Result<Socket> {
    let mut socket = Socket::new(NETLINK_ROUTE)?;
    socket.bind(&netlink_sys::SocketAddr::new(0, groups as u32))?;
    socket.set_non_blocking(true)?;
    Ok(socket)
}

impl Netlink {
    pub fn new() -> io::Result<Self> {
        open(0).map(Self)
    }

    fn ask(&self, question: RouteNetlinkMessage) -> Option<RouteNetlinkMessage> {
        let mut request = NetlinkMessage::from(question);
        request.header.flags = NLM_F_REQUEST;
        request.finalize();
        let mut bytes = vec![0; request.buffer_len()];
        request.serialize(&mut bytes);
        self.0.send(&bytes, 0).ok()?;
        let (reply, _) = self.0.recv_from_full().ok()?;
        match NetlinkMessage::deserialize(&reply).ok()?.payload {
            NetlinkPayload::InnerMessage(answer) => Some(answer),
            _ => None,
        }
    }

    /// By index, those that have an address beyond their link. That leaves out a bridge's ports and a bond's members.
    pub fn interfaces(&self) -> io::Result<BTreeMap<u32, Interface>> {
        let addresses = if_addrs::get_if_addrs()?.into_iter().filter(|address| !address.is_link_local());
        let indices = addresses.filter_map(|address| address.index);
        Ok(indices.filter_map(|index| Some((index, self.interface(index)?))).collect())
    }

    fn interface(&self, index: u32) -> Option<Interface> {
        let mut question = LinkMessage::default();
        question.header.index = index;
        let RouteNetlinkMessage::NewLink(link) = self.ask(RouteNetlinkMessage::GetLink(question))? else {
            return None;
        };
        let mut interface = Interface { name: String::new(), mtu: 0 };
        for attribute in link.attributes {
            match attribute {
                LinkAttribute::IfName(name) => interface.name = name,
                LinkAttribute::Mtu(mtu) => interface.mtu = mtu,
                _ => {}
            }
        }
        let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
        (is_ethernet && link.header.flags.contains(LinkFlags::Up)).then_some(interface)
    }

    /// How a datagram would leave a socket. `None` unless that is by a plain route to another host.
    pub fn exit(&self, from: SocketAddr, to: SocketAddr) -> Option<Exit> {
        let mut question = RouteMessage::default();
        let (family, bits) =
            if to.is_ipv4() { (AddressFamily::Inet, 32) } else { (AddressFamily::Inet6, 128) };
        question.header.address_family = family;
        question.header.source_prefix_length = bits;
        question.header.destination_prefix_length = bits;
        question.attributes = vec![
            RouteAttribute::Source(from.ip().into()),
            RouteAttribute::Destination(to.ip().into()),
            RouteAttribute::IpProto(libc::IPPROTO_UDP as u8),
            RouteAttribute::Sport(from.port()),
            RouteAttribute::Dport(to.port()),
        ];
        let RouteNetlinkMessage::NewRoute(route) = self.ask(RouteNetlinkMessage::GetRoute(question))? else {
            return None;
        };
        let mut exit = Exit { interface: 0, next_hop: to.ip(), mtu: None };
        for attribute in route.attributes {
            match attribute {
                RouteAttribute::Oif(index) => exit.interface = index,
                RouteAttribute::Gateway(RouteAddress::Inet(ip)) => exit.next_hop = ip.into(),
                RouteAttribute::Gateway(RouteAddress::Inet6(ip))
                | RouteAttribute::Via(RouteVia::Inet6(ip)) => exit.next_hop = ip.into(),
                RouteAttribute::Metrics(metrics) => {
                    exit.mtu = metrics.into_iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(mtu),
                        _ => None,
                    })
                }
                RouteAttribute::Encap(_) | RouteAttribute::Via(_) => return None,
                _ => {}
            }
        }
        (route.header.kind == RouteType::Unicast).then_some(exit)
    }
}

/// Tells that an interface, an address, a route or a rule has changed.
pub(crate) struct Monitor(AsyncFd<Socket>);

impl Monitor {
    pub fn new() -> io::Result<Self> {
        let v4 = libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV4_ROUTE | libc::RTMGRP_IPV4_RULE;
        let v6 = libc::RTMGRP_IPV6_IFADDR | libc::RTMGRP_IPV6_ROUTE | 1 << (libc::RTNLGRP_IPV6_RULE - 1);
        let socket = open(libc::RTMGRP_LINK | v4 | v6)?;
        // Only that something has changed matters, so a lost notice is no error.
        socket.set_no_enobufs(true)?;
        // SAFETY: the socket owns its descriptor, which stays the same and open until it is dropped.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    pub async fn changed(&self) -> io::Result<()> {
        let mut ready = self.0.readable().await?;
        while self.0.get_ref().recv(&mut &mut [0; 16][..], 0).is_ok() {}
        ready.clear_ready();
        Ok(())
    }
}
