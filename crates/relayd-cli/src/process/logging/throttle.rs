//! Rate-limits each call site separately, so that a flood of one message hides no other.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use parking_lot::Mutex;
use relayd_common::limits::operator::LOG_LINES;
use relayd_common::{Bucket, Moment};
use tracing::callsite::Identifier;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};

use super::backlog::OVER_RATE;

pub(super) struct Throttle {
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
