use std::io::{self, IsTerminal};
use std::sync::OnceLock;

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::config::variable;
use crate::options::LogLevel;

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

pub fn init(level: LogLevel) {
    let (filter, handle) = reload::Layer::new(targets(level));
    FILTER.get_or_init(|| handle);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(io::stderr().is_terminal() && variable("NO_COLOR").is_none())
        // It would report a closed stderr on stderr, and panic.
        .log_internal_errors(false);
    tracing_subscriber::registry().with(filter).with(lines).init();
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
