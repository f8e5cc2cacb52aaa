//! Chooses between io_uring and epoll.

use std::io;

use relayd_runtime::Driver;
use relayd_wire::status::Condition;

use super::threads::{Running, thread_error};
use crate::{Error, ErrorKind, Io};

/// `auto` is epoll, which measures as fast or faster. Only making every shard's ring shows whether they fit the limit
/// on locked memory.
pub(super) fn start_shards(io: Io, pins: &[Option<usize>]) -> Result<(Running, Driver, Condition), Error> {
    if io != Io::Uring {
        let running = Running::with_shards(Driver::Epoll, pins).map_err(thread_error)?;
        return Ok((running, Driver::Epoll, Condition::new("io_uring", "not used; epoll is", None)));
    }
    let error = match Driver::probe_uring().and_then(|()| Running::with_shards(Driver::Uring, pins)) {
        Ok(running) => return Ok((running, Driver::Uring, Condition::new("io_uring", "in use", None))),
        Err(error) => error,
    };
    let fix = match error.kind() {
        io::ErrorKind::OutOfMemory => {
            "Its rings do not fit the limit on locked memory (LimitMEMLOCK, or ulimit -l)"
        }
        _ if cfg!(any(target_env = "musl", target_pointer_width = "32")) => {
            "It takes a 64-bit build for glibc"
        }
        _ => "A seccomp profile such as Docker's, or the sysctl kernel.io_uring_disabled, may deny it",
    };
    let problem =
        format!("io_uring is not available: {error}. {fix}. Change that, or set io to auto or epoll.");
    Err(Error::new(ErrorKind::System, problem).because(error))
}
