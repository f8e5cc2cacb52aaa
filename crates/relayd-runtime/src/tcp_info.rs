//! Reads `TCP_INFO`, which socket2 lacks.

use std::os::fd::{AsRawFd, BorrowedFd};

use relayd_common::TcpInfo;

/// The 32-bit words of Linux's `struct tcp_info`, which only ever grows. The C libraries' copies end too early.
const UNACKED: usize = 6;
const RTT: usize = 17;
const TOTAL_RETRANS: usize = 25;
const MIN_RTT: usize = 37;
const DATA_SEGS_OUT: usize = 39;
/// Timeouts in a row from which a connection is stalled. A lossy link often has one, and at times two.
const STALLED_TIMEOUTS: u8 = 3;

/// `None` if the socket is not TCP.
pub(crate) fn tcp_info(socket: BorrowedFd<'_>) -> Option<TcpInfo> {
    let mut words = [0u32; DATA_SEGS_OUT + 1];
    let mut length = size_of_val(&words) as libc::socklen_t;
    let place = words.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `length` bytes, and any bytes are valid words.
    let failed = unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::IPPROTO_TCP, libc::TCP_INFO, place, &mut length)
    };
    let [_state, _congestion_state, timeouts, _probes] = words[0].to_ne_bytes();
    (failed == 0).then(|| TcpInfo {
        round_trip_micros: words[MIN_RTT],
        smoothed_micros: words[RTT],
        segments: words[DATA_SEGS_OUT],
        retransmitted: words[TOTAL_RETRANS],
        loss: 0.0,
        has_unacknowledged: words[UNACKED] > 0,
        is_stalled: timeouts >= STALLED_TIMEOUTS,
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn the_words_are_those_of_this_kernel() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut server = listener.accept().unwrap().0;
        for _ in 0..3 {
            client.write_all(b"?").and(server.read_exact(&mut [0])).unwrap();
            server.write_all(b"!").and(client.read_exact(&mut [0])).unwrap();
        }
        let info = tcp_info(client.as_fd()).unwrap();
        assert_eq!((info.segments - info.retransmitted, info.has_unacknowledged), (3, false));
        assert!(info.round_trip_micros < 1_000_000 && !info.is_stalled, "{info:?}");
    }
}
