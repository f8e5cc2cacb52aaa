//! Keeps both programs attached to the host's interfaces as they come and go.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsRawFd;

use aya::programs::tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact};
use aya::programs::{Link, LinkOrder, TcAttachType};
use netlink_sys::Socket;
use netlink_sys::protocols::NETLINK_ROUTE;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::error::{Error, innermost};
use crate::program::{Programs, has_tcx};

pub(crate) struct Interfaces {
    programs: Programs,
    /// The same after a restart, and another for each relay on the host.
    handle: TcHandle,
    /// By index, each interface's name and links. Dropping a link detaches its program.
    attached: BTreeMap<u32, (String, [SchedClassifierLink; 2])>,
    /// Becomes readable when an address comes or goes.
    changes: AsyncFd<Socket>,
}

impl Interfaces {
    pub fn new(programs: Programs, handle: u32) -> io::Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&netlink_sys::SocketAddr::new(
            0,
            (libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32,
        ))?;
        socket.set_non_blocking(true)?;
        // Only that something has changed matters, so a lost notice is no error.
        socket.set_no_enobufs(true)?;
        // SAFETY: the socket owns its descriptor, which stays the same and open until it is dropped.
        let changes = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        Ok(Self { programs, handle: handle.max(1).into(), attached: BTreeMap::new(), changes })
    }

    pub fn names(&self) -> Vec<String> {
        self.attached.values().map(|(name, _)| name.clone()).collect()
    }

    pub async fn changed(&self) -> io::Result<()> {
        let mut ready = self.changes.readable().await?;
        while self.changes.get_ref().recv(&mut &mut [0; 16][..], 0).is_ok() {}
        ready.clear_ready();
        Ok(())
    }

    /// Attaches to each Ethernet interface with an address beyond its link, which leaves out a bridge's ports and a
    /// bond's members. One failure does not stop the rest.
    pub fn attach(&mut self) -> Result<(), Error> {
        let addresses = if_addrs::get_if_addrs().map_err(Error::Interfaces)?;
        let routable = addresses.into_iter().filter(|address| !address.is_link_local());
        let wanted: BTreeMap<_, _> =
            routable.filter_map(|address| Some((address.index?, address.name))).collect();
        self.attached.retain(|index, _| wanted.contains_key(index));
        let mut outcome = Ok(());
        for (index, name) in wanted {
            if self.attached.contains_key(&index) || !self.is_ethernet(&name) {
                continue;
            }
            let egress = self.hook(&name, TcAttachType::Egress);
            match egress.and_then(|egress| Ok([egress, self.hook(&name, TcAttachType::Ingress)?])) {
                Ok(links) => drop(self.attached.insert(index, (name, links))),
                Err(cause) => outcome = Err(Error::Attach { interface: name, cause }),
            }
        }
        outcome
    }

    fn is_ethernet(&self, name: &str) -> bool {
        // SAFETY: all zeros is a valid ifreq. Its name keeps a final zero, and the kernel writes only within it.
        unsafe {
            let mut request: libc::ifreq = std::mem::zeroed();
            for (place, byte) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
                *place = byte as _;
            }
            libc::ioctl(self.changes.as_raw_fd(), libc::SIOCGIFHWADDR as _, &mut request) == 0
                && request.ifr_ifru.ifru_hwaddr.sa_family == libc::ARPHRD_ETHER
        }
    }

    /// Last at ingress, so that a firewall at tc goes first. First at egress, because what comes after it there will
    /// see the forwarded datagrams too.
    fn hook(&mut self, interface: &str, hook: TcAttachType) -> io::Result<SchedClassifierLink> {
        let (order, priority) = match hook {
            TcAttachType::Ingress => (LinkOrder::last(), 0xde00),
            _ => (LinkOrder::first(), 1),
        };
        let options = if has_tcx() {
            TcAttachOptions::TcxOrder(order)
        } else {
            // The qdisc may be there already, and so may the filter of a relayd that was killed.
            let _ = qdisc_add_clsact(interface);
            let _ = SchedClassifierLink::attached(interface, hook, priority, self.handle, None)?.detach();
            TcAttachOptions::Netlink(NlOptions { priority, handle: self.handle, classid: None })
        };
        let program = self.programs.at(hook)?;
        let link = program.attach_with_options(interface, hook, options).map_err(innermost)?;
        program.take_link(link).map_err(innermost)
    }
}
