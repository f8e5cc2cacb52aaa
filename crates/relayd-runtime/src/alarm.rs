//! One shard's timer for waits under a millisecond, which tokio's cannot keep.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::Duration;

use relayd_common::Moment;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

/// All who wait are woken together, at the earliest time that any has asked for. So they share a wake-up.
pub struct Alarm {
    timer: AsyncFd<OwnedFd>,
    due: Cell<Option<Moment>>,
    rung: Notify,
}

impl Alarm {
    pub fn new() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let timer =
            unsafe { libc::timerfd_create(libc::CLOCK_MONOTONIC, libc::TFD_NONBLOCK | libc::TFD_CLOEXEC) };
        if timer < 0 {
            return Err(io::Error::last_os_error());
        }
        // SAFETY: the descriptor is new, and the AsyncFd owns it from here on.
        let timer =
            unsafe { AsyncFd::register_with_interest(OwnedFd::from_raw_fd(timer), Interest::READABLE) }?;
        Ok(Self { timer, due: Cell::new(None), rung: Notify::new() })
    }

    /// Must run for as long as anyone waits. The timer is never read, since setting it again clears it.
    pub async fn keep_ringing(&self) {
        while let Ok(mut ready) = self.timer.readable().await {
            ready.clear_ready();
            self.due.set(None);
            self.rung.notify_waiters();
        }
    }

    /// Ends within `most`, which is less than a second.
    pub async fn wait(&self, most: Duration, now: Moment) {
        // Setting a timer is dear, so one that is nearly right stays.
        if self.due.get().is_none_or(|due| due > now + most + most / 8) {
            let time = |nanos: u32| libc::timespec { tv_sec: 0, tv_nsec: nanos.into() };
            let setting =
                libc::itimerspec { it_interval: time(0), it_value: time(most.subsec_nanos().max(1)) };
            // SAFETY: `setting` outlives the call, and the old setting may be null.
            if unsafe { libc::timerfd_settime(self.timer.as_raw_fd(), 0, &setting, std::ptr::null_mut()) }
                != 0
            {
                return;
            }
            self.due.set(Some(now + most));
        }
        self.rung.notified().await;
    }
}
