//! The log on standard error. No thread of the relay ever waits for it.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use parking_lot::Mutex;
use relayd_common::limits::operator::{LOG_BACKLOG, LOG_LINES};
use relayd_common::{Bucket, Moment};
use tracing::callsite::Identifier;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

/// Between two reports of lines that were left out.
const LOG_REPORT: Duration = Duration::from_secs(1);
/// How long the last log lines may hold up the exit.
const LOG_FLUSH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// `prepare` runs first on the log's thread.
pub fn init(level: LogLevel, format: LogFormat, prepare: fn()) {
    let (filter, handle) = reload::Layer::new(targets(level));
    FILTER.get_or_init(|| handle);
    // Internal errors would go straight to standard error, and panic if that is closed.
    let lines = fmt::layer().with_writer(start(prepare)).with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines
            .with_ansi(
                io::stderr().is_terminal()
                    && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
            )
            .boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(filter).with(Throttle::default()).with(lines).init();
}

pub fn set_level(level: LogLevel) {
    if let Some(Err(cause)) = FILTER.get().map(|filter| filter.reload(targets(level))) {
        tracing::warn!("cannot change the log level: {cause}");
    }
}

fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Off => LevelFilter::OFF,
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
        LogLevel::Trace => LevelFilter::TRACE,
    };
    // Other crates' detailed logs make no promise about secrets.
    Targets::new().with_target("relayd", level).with_default(level.min(LevelFilter::WARN))
}

// Lines on their way to standard error, which may be a pipe that nobody reads.

/// Lines that were left out and are not yet reported.
static OVER_RATE: AtomicU64 = AtomicU64::new(0);
static OVER_BACKLOG: AtomicU64 = AtomicU64::new(0);

static QUEUE: OnceLock<SyncSender<Entry>> = OnceLock::new();

enum Entry {
    Line(Vec<u8>),
    Flushed(SyncSender<()>),
}

/// Takes each write for one whole line, which is how the formatter makes them.
struct Lines;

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

fn start(prepare: fn()) -> fn() -> Lines {
    let (queue, entries) = mpsc::sync_channel(LOG_BACKLOG);
    if thread::Builder::new().name("relayd-log".into()).spawn(move || write_all(&entries, prepare)).is_ok() {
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

fn write_all(entries: &Receiver<Entry>, prepare: fn()) {
    prepare();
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

// Rate-limits each call site separately, so that a flood of one message hides no other.

struct Throttle {
    start: Instant,
    buckets: Mutex<HashMap<Identifier, Bucket>>,
}

impl Default for Throttle {
    fn default() -> Self {
        Self { start: Instant::now(), buckets: Mutex::default() }
    }
}

impl<S: Subscriber> Layer<S> for Throttle {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        // Whoever asks for debugging wants every line.
        if *event.metadata().level() > Level::INFO {
            return true;
        }
        let now = Moment::START + self.start.elapsed();
        let allowed =
            self.buckets.lock().entry(event.metadata().callsite()).or_default().take(LOG_LINES, now);
        OVER_RATE.fetch_add((!allowed).into(), Relaxed);
        allowed
    }
}
