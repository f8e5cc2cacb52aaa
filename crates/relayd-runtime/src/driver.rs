use std::cell::Cell;
use std::io::{self, Write};
use std::thread;
use std::time::Instant;

use relayd_common::Moment;

/// Submissions that a ring holds before it must enter the kernel.
#[cfg(uring)]
const RING_SUBMISSIONS: u32 = 256;
/// Completions that a ring holds. The kernel keeps any more on a slower list.
#[cfg(uring)]
const RING_COMPLETIONS: u32 = 8192;
/// Reads on a shard that never rests, after which its tasks stop so that the ring is submitted.
const TURNS_PER_SUBMISSION: u32 = 128;

thread_local! {
    /// Turns on this shard since its ring was last seen to be submitted.
    static TURNS: Cell<u32> = const { Cell::new(0) };
}

/// How a shard waits for its sockets. Both are single-thread tokio runtimes, so the same tasks run on either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Driver {
    Uring,
    Epoll,
}

impl Driver {
    /// Whether this process may use io_uring, and the kernel's is good enough for sockets.
    pub fn probe_uring() -> io::Result<()> {
        // Closing a ring later interrupts a system call of the thread that used it, so that is not the caller's.
        let probe = std::thread::Builder::new().spawn(Self::try_uring)?;
        probe.join().unwrap_or_else(|_| Err(io::Error::other("the probe failed")))
    }

    #[cfg(not(uring))]
    fn try_uring() -> io::Result<()> {
        Err(no_uring())
    }

    #[cfg(uring)]
    fn try_uring() -> io::Result<()> {
        let ring = tokio_uring::uring_builder().build(2)?;
        // A seccomp filter may allow making a ring and deny entering it.
        ring.submit()?;
        if ring.params().is_feature_fast_poll() && ring.params().is_feature_nodrop() {
            Ok(())
        } else {
            Err(io::Error::other("the kernel is older than 5.7"))
        }
    }

    /// A runtime for the calling thread. A ring counts against the limit on locked memory.
    pub fn runtime(self) -> io::Result<Runtime> {
        Ok(Runtime(match self {
            #[cfg(not(uring))]
            Self::Uring => return Err(no_uring()),
            #[cfg(uring)]
            Self::Uring => Kind::Uring(uring_runtime(true).or_else(|_| uring_runtime(false))?),
            Self::Epoll => Kind::Epoll(tokio::runtime::Builder::new_current_thread().enable_all().build()?),
        }))
    }

    /// Runs `main`, and the tasks that it spawns, on the calling thread.
    pub fn run(self, main: impl Future<Output = ()>) -> io::Result<()> {
        self.runtime().map(|runtime| runtime.run(main))
    }

    /// Counts a turn of a task that waits by readiness, and says whether it must call [`Self::end_turn`].
    ///
    /// Many such tasks keep the thread from parking, though each of them waits. Once this says so it does
    /// to them all, until they have all stopped and the ring is submitted.
    #[inline]
    pub fn is_ring_due(self) -> bool {
        self == Self::Uring && TURNS.replace(TURNS.get().saturating_add(1)) >= TURNS_PER_SUBMISSION
    }

    /// Lets the shard's other work run. A loop that is always ready must call this after a bounded amount.
    pub async fn end_turn(self) {
        match self {
            Self::Uring => {
                // The ring is submitted only when the thread parks, which a mere yield would prevent.
                #[cfg(uring)]
                let _ = tokio_uring::no_op().await;
                TURNS.set(0);
            }
            Self::Epoll => tokio::task::yield_now().await,
        }
    }
}

/// One shard's single-thread runtime.
pub struct Runtime(Kind);

enum Kind {
    #[cfg(uring)]
    Uring(tokio_uring::Runtime),
    Epoll(tokio::runtime::Runtime),
}

impl Runtime {
    pub fn run(self, main: impl Future<Output = ()>) {
        match self.0 {
            #[cfg(uring)]
            Kind::Uring(runtime) => runtime.block_on(main),
            Kind::Epoll(runtime) => tokio::task::LocalSet::new().block_on(&runtime, main),
        }
    }
}

/// The `tuned` flags need Linux 6.0. They spare the thread an interrupt for each completion.
#[cfg(uring)]
fn uring_runtime(tuned: bool) -> io::Result<tokio_uring::Runtime> {
    let mut ring = tokio_uring::uring_builder();
    ring.setup_cqsize(RING_COMPLETIONS);
    if tuned {
        ring.setup_coop_taskrun().setup_single_issuer();
    }
    tokio_uring::Runtime::new(tokio_uring::builder().entries(RING_SUBMISSIONS).uring_builder(&ring))
}

#[cfg(not(uring))]
pub(crate) fn no_uring() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "this build lacks it")
}

// Work whose panic ends the process: a relay without it would look healthy and carry nothing.

/// Aborts if it is dropped by a panic.
pub struct Vital;

impl Drop for Vital {
    fn drop(&mut self) {
        if thread::panicking() {
            let thread = thread::current();
            let name = thread.name().unwrap_or("a thread");
            let _ = writeln!(
                io::stderr(),
                "relayd: {name} died, so the process ends. This is a bug: please report it."
            );
            std::process::abort();
        }
    }
}

pub async fn vital(task: impl Future<Output = ()>) {
    let _guard = Vital;
    task.await;
}

/// Spawns such a task on this shard.
pub fn spawn_vital<F: Future<Output = ()> + 'static>(task: impl FnOnce() -> F + 'static) {
    // The future is made in place. One that was passed in would take its size twice.
    tokio::task::spawn_local(async move {
        let _guard = Vital;
        task().await;
    });
}

/// Turns the monotonic clock into [`Moment`]s.
#[derive(Clone, Copy, Debug)]
pub struct Clock(Instant);

impl Clock {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    #[inline]
    pub fn now(self) -> Moment {
        let elapsed = self.0.elapsed();
        let micros = elapsed.as_secs() * 1_000_000 + u64::from(elapsed.subsec_micros());
        Moment::from_micros(Moment::BOOT.as_micros() + micros)
    }

    pub fn instant(self, moment: Moment) -> tokio::time::Instant {
        (self.0 + moment.since(Moment::BOOT)).into()
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;
    use crate::Driver;

    #[test]
    fn a_panic_on_a_shard_ends_the_process_with_a_message() {
        if std::env::var_os("BE_THE_SHARD").is_some() {
            let main = async {
                spawn_vital(|| async { panic!("a fault that this test provokes") });
                tokio::time::sleep(std::time::Duration::from_secs(60)).await;
            };
            let shard =
                thread::Builder::new().name("relayd-shard-0".into()).spawn(|| Driver::Epoll.run(main));
            return shard.unwrap().join().unwrap().unwrap();
        }
        let child = Command::new("sh")
            .args(["-c", r#"ulimit -c 0; exec "$0" --nocapture a_panic_on_a_shard"#])
            .arg(std::env::current_exe().unwrap())
            .env("BE_THE_SHARD", "1")
            .output()
            .unwrap();
        assert_eq!(child.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&child.stderr).contains("relayd-shard-0 died, so the process ends"));
    }
}
