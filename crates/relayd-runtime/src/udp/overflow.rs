//! Datagrams that the kernel dropped before they were read.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use socket2::Socket;

use crate::host::check;

/// The kernel's count for one socket. It is fetched when asked for, so the packet path pays nothing.
#[derive(Default)]
pub struct Overflows(Mutex<(Weak<Socket>, u64)>);

impl Overflows {
    /// Follows `socket` while the result lives, so that a count which outlives it does not hold its port.
    pub fn watch(&self, socket: &Socket) -> io::Result<Arc<Socket>> {
        let socket = Arc::new(socket.try_clone()?);
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0 = Arc::downgrade(&socket);
        Ok(socket)
    }

    pub fn total(&self) -> u64 {
        let (socket, total) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(Ok(count)) = socket.upgrade().map(|socket| kernel_count(&socket)) {
            // The kernel's count wraps at 32 bits.
            *total += u64::from(count.wrapping_sub(*total as u32));
        }
        *total
    }
}

fn kernel_count(socket: &Socket) -> io::Result<u32> {
    const DROPS: usize = libc::SK_MEMINFO_DROPS as usize;
    let mut info = [0u32; DROPS + 1];
    let fd = socket.as_raw_fd();
    let mut length = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the pointer and the length describe `info`, which outlives the call.
    check(unsafe {
        libc::getsockopt(fd, libc::SOL_SOCKET, libc::SO_MEMINFO, info.as_mut_ptr().cast(), &mut length)
    })?;
    Ok(info[DROPS])
}

#[cfg(test)]
mod tests {
    use std::net::UdpSocket;
    use std::time::{Duration, Instant};

    use super::*;

    #[test]
    fn what_is_not_received_is_counted() {
        let (socket, overflows) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Overflows::default());
        let watched = overflows.watch(&socket.try_clone().unwrap().into()).unwrap();
        watched.set_recv_buffer_size(4096).unwrap();
        socket.set_nonblocking(true).unwrap();
        for _ in 0..100 {
            socket.send_to(&[0; 1000], socket.local_addr().unwrap()).unwrap();
        }
        let (mut received, start) = (0, Instant::now());
        while received + overflows.total() != 100 {
            received += u64::from(socket.recv(&mut [0; 1000]).is_ok());
            assert!(start.elapsed() < Duration::from_secs(30));
        }
        drop(watched);
        assert!(received < 100);
        assert_eq!(overflows.total(), 100 - received);
    }
}
