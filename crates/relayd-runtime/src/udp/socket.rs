use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use libc::c_int;
use relayd_common::offload::{Gso, LiveOffloads, Offloads};
use socket2::{Socket, Type};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

#[derive(Clone, Copy, Debug)]
pub struct SocketOptions {
    /// What to ask of the kernel in each direction.
    pub buffer_bytes: usize,
    /// Lets the kernel deliver a train of datagrams as one message (GRO).
    pub trains: bool,
    /// Lets routers fragment what it sends over IPv4.
    pub may_fragment: bool,
}

/// Binds `count` sockets to one port, which nothing else may hold. Returns the address that they have.
pub fn bind_group(
    address: SocketAddr,
    count: usize,
    options: SocketOptions,
) -> io::Result<(SocketAddr, Vec<Socket>)> {
    let bind = |address, shared| {
        crate::bind_socket(address, Type::DGRAM, |socket| {
            socket.set_reuse_address(false)?;
            socket.set_reuse_port(shared)?;
            configure(socket, address.ip().is_unspecified(), options)
        })
    };
    // The first bind is exclusive, so that a second relay fails rather than takes half the traffic.
    // Sharing that same socket afterwards leaves no moment in which the port is free.
    let first = bind(address, false)?;
    first.set_reuse_port(count > 1)?;
    let address = local_address(&first)?;
    let others = (1..count).map(|_| bind(address, true));
    Ok((address, std::iter::once(Ok(first)).chain(others).collect::<io::Result<_>>()?))
}

fn configure(socket: &Socket, wildcard: bool, options: SocketOptions) -> io::Result<()> {
    let bytes = c_int::try_from(options.buffer_bytes).unwrap_or(c_int::MAX);
    for (forced, plain) in [(libc::SO_RCVBUFFORCE, libc::SO_RCVBUF), (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF)]
    {
        // Without CAP_NET_ADMIN the kernel grants up to its sysctl.
        set_option(socket, libc::SOL_SOCKET, forced, bytes)
            .or_else(|_| set_option(socket, libc::SOL_SOCKET, plain, bytes))?;
    }
    if options.trains {
        // A kernel without GRO delivers single datagrams, which is only slower.
        let _ = set_option(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    }
    if options.may_fragment {
        set_option(socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DONT)?;
    }
    match (wildcard, local_address(socket)?) {
        (false, _) => Ok(()),
        (true, SocketAddr::V4(_)) => set_option(socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1),
        (true, SocketAddr::V6(_)) => set_option(socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1),
    }
}

fn local_address(socket: &Socket) -> io::Result<SocketAddr> {
    socket.local_addr()?.as_socket().ok_or_else(|| io::Error::other("not an IP socket"))
}

pub(super) fn set_option(socket: &impl AsRawFd, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
    let length = size_of::<c_int>() as libc::socklen_t;
    // SAFETY: the pointer and the length describe `value`, which outlives the call.
    match unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, (&raw const value).cast(), length) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A nonblocking UDP socket that belongs to the current thread's runtime.
pub struct BatchSocket {
    pub(super) io: AsyncFd<Arc<Socket>>,
    pub(super) is_ipv6: bool,
    can_segment: bool,
    offloads: Option<Arc<LiveOffloads>>,
    /// Whether GRO is on, once the offloads have set it.
    has_gro: Cell<Option<bool>>,
}

impl BatchSocket {
    pub fn new(socket: Socket) -> io::Result<Self> {
        Self::shared(Arc::new(socket))
    }

    /// Two shards may hold one socket for a moment, while a session changes hands.
    pub fn shared(socket: Arc<Socket>) -> io::Result<Self> {
        let is_ipv6 = local_address(&socket)?.is_ipv6();
        // A kernel without GSO would ignore the control message and send one huge datagram.
        let can_segment = set_option(&socket, libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        // Sends never wait, and interest in them would wake the shard after each one.
        // SAFETY: the socket owns its descriptor, which stays the same and open until it is dropped.
        let io = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        Ok(Self { io, is_ipv6, can_segment, offloads: None, has_gro: Cell::new(None) })
    }

    /// From now on it sends and takes only the trains that `offloads` allow.
    pub fn within(self, offloads: Arc<LiveOffloads>) -> Self {
        Self { offloads: Some(offloads), ..self }
    }

    pub(super) fn gso(&self) -> Gso {
        match &self.offloads {
            _ if !self.can_segment => Gso::Off,
            Some(offloads) => offloads.get().gso,
            None => Gso::On,
        }
    }

    /// Call it when the socket is empty: with GRO off, a train that is queued already would read as one datagram.
    #[inline]
    pub(super) fn follow_gro(&self) {
        if let Some(Offloads { gro, .. }) = self.offloads.as_ref().map(|offloads| offloads.get())
            && self.has_gro.replace(Some(gro)) != Some(gro)
        {
            let _ = set_option(&self.io, libc::SOL_UDP, libc::UDP_GRO, gro.into());
        }
    }

    /// Waits until [`Receiver::receive_now`](super::Receiver::receive_now) may find something.
    pub async fn readable(&self) -> io::Result<()> {
        self.io.readable().await.map(drop)
    }

    pub(super) fn fd(&self) -> RawFd {
        self.io.as_raw_fd()
    }
}

relayd_common::reasons! {
    /// Why a datagram was lost on its way in or out.
    pub enum IoDrop {
        /// Larger than the service accepts, or the kernel failed to hand it over.
        Unreadable = "unreadable",
        SendBufferFull = "send_buffer_full",
        /// The kernel refused it, such as when there is no route.
        SendFailed = "send_failed",
    }
}
