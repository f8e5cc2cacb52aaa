//! Starts and ends a relay's threads.

use std::io;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use tokio_util::sync::CancellationToken;

use crate::{Error, ErrorKind};

/// A thread reports once on this whether it is serving.
pub(super) type Ready = mpsc::SyncSender<io::Result<()>>;

/// A relay's threads. Dropping this ends them.
pub(crate) struct Running {
    stopping: CancellationToken,
    threads: Vec<(JoinHandle<()>, CancellationToken)>,
}

impl Running {
    pub(super) fn new(stopping: CancellationToken) -> Self {
        Self { stopping, threads: Vec::new() }
    }

    /// Starts a thread and waits until it serves.
    pub(super) fn spawn(
        &mut self,
        name: String,
        run: impl FnOnce(&Ready) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let ((ready, readiness), ended) = (mpsc::sync_channel(2), CancellationToken::new());
        let end = ended.clone().drop_guard();
        let spawned = thread::Builder::new().name(name.clone()).spawn(move || {
            let _guards = (relayd_runtime::Vital, end);
            let _ = ready.send(run(&ready));
        });
        let started = spawned.and_then(|thread| {
            self.threads.push((thread, ended));
            readiness.recv().unwrap_or_else(|_| Err(io::Error::other("it ended")))
        });
        started.map_err(|error| {
            let fix = "Check the limits on threads, open files and locked memory, or use fewer shards.";
            Error::new(ErrorKind::System, format!("cannot start the thread {name}: {error}. {fix}"))
        })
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
        for (thread, _) in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
