//! Starts and ends a relay's threads.

use std::io;
use std::pin::Pin;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use relayd_runtime::{Driver, host};
use relayd_wire::finding::Finding;
use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind, Io};

/// A thread reports once on this whether it is serving.
pub(super) type Ready = mpsc::SyncSender<io::Result<()>>;

type Job = Box<dyn FnOnce(Ready) -> Pin<Box<dyn Future<Output = ()>>> + Send>;

/// A relay's threads. Dropping this ends them.
pub(crate) struct Running {
    pub(super) stopping: CancellationToken,
    /// Shards that have their runtime and wait for their work, the first one last.
    idle_shards: Vec<mpsc::SyncSender<(Job, Ready)>>,
    threads: Vec<(JoinHandle<()>, CancellationToken)>,
}

impl Running {
    /// Starts a thread with a runtime for each shard, pinned to its CPU if it has one.
    pub(super) fn with_shards(driver: Driver, pins: &[Option<usize>]) -> io::Result<Self> {
        let mut running =
            Self { stopping: CancellationToken::new(), idle_shards: Vec::new(), threads: Vec::new() };
        for (index, &cpu) in pins.iter().enumerate() {
            let (jobs, job) = mpsc::sync_channel::<(Job, Ready)>(1);
            running.idle_shards.insert(0, jobs);
            running.spawn(format!("relayd-shard-{index}"), move |ready| {
                if let Some(Err(error)) = cpu.map(host::pin_to_cpu) {
                    tracing::warn!("shard {index} is not pinned to a CPU: {error}");
                }
                let runtime = driver.runtime()?;
                let _ = ready.send(Ok(()));
                if let Ok((job, ready)) = job.recv() {
                    runtime.run(job(ready));
                }
                Ok(())
            })?;
        }
        Ok(running)
    }

    /// Gives the next shard its work, and waits until it serves.
    pub(super) fn employ_shard<F: Future<Output = ()> + 'static>(
        &mut self,
        serve: impl FnOnce(Ready) -> F + Send + 'static,
    ) -> io::Result<()> {
        let (ready, readiness) = mpsc::sync_channel(1);
        let job: Job = Box::new(move |ready| Box::pin(serve(ready)));
        let _ = self.idle_shards.pop().map(|shard| shard.send((job, ready)));
        await_readiness(&readiness)
    }

    /// Starts a thread and waits until it serves.
    pub(super) fn spawn(
        &mut self,
        name: String,
        run: impl FnOnce(&Ready) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (ready, readiness) = mpsc::sync_channel(2);
        let ended = CancellationToken::new();
        let end = ended.clone().drop_guard();
        let thread = thread::Builder::new().name(name).spawn(move || {
            let _guards = (relayd_runtime::Vital, end);
            let _ = ready.send(run(&ready));
        })?;
        self.threads.push((thread, ended));
        await_readiness(&readiness)
    }

    pub async fn stop(&mut self) {
        self.stopping.cancel();
        for (_, ended) in &self.threads {
            ended.cancelled().await;
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.idle_shards.clear();
        for (thread, _) in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn await_readiness(readiness: &mpsc::Receiver<io::Result<()>>) -> io::Result<()> {
    readiness.recv().unwrap_or_else(|_| Err(io::Error::other("it ended")))
}

pub(super) fn thread_error(error: io::Error) -> Error {
    let fix = "Check the limits on threads and open files, or use fewer shards.";
    Error::new(ErrorKind::System, format!("cannot start a thread: {error}. {fix}")).because(error)
}

// Chooses between io_uring and epoll.

/// `auto` is epoll, which measures as fast or faster. Only making every shard's ring shows whether they fit the limit
/// on locked memory.
pub(super) fn start_shards(io: Io, pins: &[Option<usize>]) -> Result<(Running, Driver, Finding), Error> {
    if io != Io::Uring {
        let running = Running::with_shards(Driver::Epoll, pins).map_err(thread_error)?;
        return Ok((running, Driver::Epoll, Finding::new("io_uring", "not used; epoll is", None)));
    }
    let error = match Driver::probe_uring().and_then(|()| Running::with_shards(Driver::Uring, pins)) {
        Ok(running) => return Ok((running, Driver::Uring, Finding::new("io_uring", "in use", None))),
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
