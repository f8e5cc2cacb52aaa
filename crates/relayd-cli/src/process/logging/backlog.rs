//! Lines on their way to standard error, which may be a pipe that nobody reads.

use std::io::{self, Write};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Instant;

use relayd_common::limits::operator::{LOG_BACKLOG, LOG_FLUSH, LOG_REPORT};

use crate::process::capabilities::drop_loading_capabilities;

/// Lines that were left out and are not yet reported.
pub(super) static OVER_RATE: AtomicU64 = AtomicU64::new(0);
static OVER_BACKLOG: AtomicU64 = AtomicU64::new(0);

static QUEUE: OnceLock<SyncSender<Entry>> = OnceLock::new();

enum Entry {
    Line(Vec<u8>),
    Flushed(SyncSender<()>),
}

/// Takes each write for one whole line, which is how the formatter makes them.
pub(super) struct Lines;

impl Write for Lines {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let Some(queue) = QUEUE.get() else { return io::stderr().write(line) };
        OVER_BACKLOG.fetch_add(queue.try_send(Entry::Line(line.to_vec())).is_err().into(), Relaxed);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn start() -> fn() -> Lines {
    let (queue, entries) = mpsc::sync_channel(LOG_BACKLOG);
    if thread::Builder::new().name("relayd-log".into()).spawn(move || write_all(&entries)).is_ok() {
        QUEUE.get_or_init(|| queue);
    }
    || Lines
}

/// Waits up to [`LOG_FLUSH`] for the queued lines to be written.
pub fn flush() {
    report_losses();
    let (flushed, done) = mpsc::sync_channel(1);
    if QUEUE.get().is_some_and(|queue| queue.try_send(Entry::Flushed(flushed)).is_ok()) {
        let _ = done.recv_timeout(LOG_FLUSH);
    }
}

fn write_all(entries: &Receiver<Entry>) {
    drop_loading_capabilities();
    // A line is only ever lost soon after another, so a quiet log needs no timer.
    while let Ok(first) = entries.recv() {
        let due = Instant::now() + LOG_REPORT;
        let mut next = Some(first);
        while let Some(entry) = next {
            match entry {
                Entry::Line(line) => drop(io::stderr().write_all(&line)),
                Entry::Flushed(flushed) => drop(flushed.send(())),
            }
            next =
                due.checked_duration_since(Instant::now()).and_then(|left| entries.recv_timeout(left).ok());
        }
        report_losses();
    }
}

fn report_losses() {
    let [over_rate, over_backlog] = [&OVER_RATE, &OVER_BACKLOG].map(|count| count.swap(0, Relaxed));
    if over_rate + over_backlog > 0 {
        tracing::warn!(over_rate, over_backlog, "log lines were left out; the metrics count every event");
    }
}
