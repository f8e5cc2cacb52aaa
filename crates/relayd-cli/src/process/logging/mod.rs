//! The log on standard error. No thread of the relay ever waits for it.

mod backlog;
mod throttle;

use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use clap::ValueEnum;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, fmt, reload};

pub use self::backlog::flush;
use self::throttle::Throttle;
use crate::values::variables::variable;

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

pub fn init(level: LogLevel, format: LogFormat) {
    let (filter, handle) = reload::Layer::new(targets(level));
    FILTER.get_or_init(|| handle);
    // Internal errors would go straight to standard error, and panic if that is closed.
    let lines = fmt::layer().with_writer(backlog::start()).with_target(false).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => {
            lines.with_ansi(io::stderr().is_terminal() && variable("NO_COLOR").is_none()).boxed()
        }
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
