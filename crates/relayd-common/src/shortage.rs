//! Tells resource exhaustion on this host from other errors.

use std::fs::{self, File};
use std::io;

/// Whether the cause is a lack of descriptors, memory, buffers or epoll watches.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(
        error.raw_os_error(),
        Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::ENOBUFS | libc::ENOSPC)
    )
}

/// Runs blocking work whose error does not keep the errno, and says with the error whether a shortage caused it.
///
/// glibc, for one, reports a name as unknown when it has no descriptor to look it up with.
pub fn watch<T, E>(work: impl FnOnce() -> Result<T, E>) -> Result<T, (E, bool)> {
    // A call that always fails overwrites what earlier work left in this thread's errno.
    let _ = fs::metadata("");
    work().map_err(|error| {
        let was_short = is_shortage(&io::Error::last_os_error());
        (error, was_short || File::open("/").is_err_and(|error| is_shortage(&error)))
    })
}
