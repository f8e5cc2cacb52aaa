//! The system calls of kernel TLS.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use libc::{SOL_TLS, c_int, c_void};

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// The control message that names a record's type.
#[repr(C)]
struct RecordType {
    header: libc::cmsghdr,
    kind: u8,
}

/// Adds the TLS layer to an established connection. Until it has keys it changes nothing.
pub(crate) fn attach(socket: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: the name has three bytes.
    unsafe { set_option(socket, libc::SOL_TCP, libc::TCP_ULP, c"tls".as_ptr().cast(), 3) }
}

#[cfg(not(target_env = "musl"))]
pub(crate) fn set_key(
    socket: BorrowedFd<'_>,
    direction: Direction,
    info: &ktls::CryptoInfo,
) -> io::Result<()> {
    let name = match direction {
        Direction::Read => libc::TLS_RX,
        Direction::Write => libc::TLS_TX,
    };
    // SAFETY: `info` gives the address and the size of one structure that it owns.
    unsafe { set_option(socket, SOL_TLS, name, info.as_ptr(), info.size()) }
}

/// # Safety
/// `value` must be readable for `length` bytes.
unsafe fn set_option(
    socket: BorrowedFd<'_>,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: usize,
) -> io::Result<()> {
    // SAFETY: the caller vouches for `value`.
    checked(unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, length as _) } as isize)
        .map(drop)
}

/// The records written under the present key. `info_len` is the size of the structure that set it.
#[cfg(not(target_env = "musl"))]
pub(crate) fn records_written(socket: BorrowedFd<'_>, info_len: usize) -> io::Result<u64> {
    let mut space = [0u8; 64];
    let info = space.get_mut(..info_len).ok_or(io::ErrorKind::InvalidInput)?;
    let value = info.as_mut_ptr().cast();
    let mut length = info_len as libc::socklen_t;
    // SAFETY: `value` is writable for `length` bytes.
    let outcome = unsafe { libc::getsockopt(socket.as_raw_fd(), SOL_TLS, libc::TLS_TX, value, &mut length) };
    checked(outcome as isize)?;
    // Every cipher's structure ends in the sequence number.
    Ok(u64::from_be_bytes(*info.last_chunk().ok_or(io::ErrorKind::InvalidInput)?))
}

/// Reads plaintext of one record type, and returns that type and the length. `None` is the end of the stream.
pub(crate) fn receive(socket: BorrowedFd<'_>, space: &mut [u8]) -> io::Result<Option<(u8, usize)>> {
    let mut data = libc::iovec { iov_base: space.as_mut_ptr().cast(), iov_len: space.len() };
    let mut record = record_type(0, 0);
    let mut message = message(&mut data, &mut record);
    // SAFETY: `message` points to `space` and `record`, which are writable for the lengths that it gives.
    let length = checked(unsafe { libc::recvmsg(socket.as_raw_fd(), &mut message, libc::MSG_DONTWAIT) })?;
    Ok((record.header.cmsg_type == libc::TLS_GET_RECORD_TYPE).then_some((record.kind, length)))
}

/// Writes one short record that is not data.
pub(crate) fn send_control(socket: BorrowedFd<'_>, kind: u8, body: &[u8]) -> io::Result<()> {
    let mut data = libc::iovec { iov_base: body.as_ptr().cast_mut().cast(), iov_len: body.len() };
    let mut record = record_type(libc::TLS_SET_RECORD_TYPE, kind);
    let message = message(&mut data, &mut record);
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: `message` points to `body` and `record`, which the kernel only reads.
    let sent = checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &message, flags) })?;
    if sent == body.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

fn record_type(cmsg_type: c_int, kind: u8) -> RecordType {
    // SAFETY: the header is plain integers.
    let mut header: libc::cmsghdr = unsafe { std::mem::zeroed() };
    header.cmsg_len = (std::mem::offset_of!(RecordType, kind) + 1) as _;
    header.cmsg_level = SOL_TLS;
    header.cmsg_type = cmsg_type;
    RecordType { header, kind }
}

fn message(data: &mut libc::iovec, record: &mut RecordType) -> libc::msghdr {
    // SAFETY: zeros are a message with no name, data or control.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = data;
    message.msg_iovlen = 1;
    message.msg_control = std::ptr::from_mut(record).cast();
    message.msg_controllen = size_of::<RecordType>() as _;
    message
}

pub(crate) fn checked(outcome: isize) -> io::Result<usize> {
    usize::try_from(outcome).map_err(|_| io::Error::last_os_error())
}
