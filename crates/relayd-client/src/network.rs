//! Notices that a connection can no longer work, long before it would time out.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use relayd_dial::{Dialer, source_address};
use tokio::time::sleep;

/// Between two looks at the route to the relay. A look sends nothing.
const LOOK: Duration = Duration::from_millis(500);
/// If this much more has passed by the wall clock, the host was asleep. The monotonic clock stops then.
const SUSPEND: Duration = Duration::from_secs(10);

pub(crate) enum Change {
    /// The address from which the host sends to the relay, before and now. `None` if it has no route.
    Route([Option<IpAddr>; 2]),
    Resumed,
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Route([_, None]) => f.write_str("the route to the relay has gone"),
            Self::Route([None, Some(now)]) => write!(f, "there is a route to the relay, from {now}"),
            Self::Route([Some(before), Some(now)]) => {
                write!(f, "the route to the relay now leaves from {now}, and not from {before}")
            }
            Self::Resumed => f.write_str("this host has been asleep"),
        }
    }
}

#[derive(Default)]
pub(crate) struct Network {
    /// The relay's address at the last look, and the source for it.
    route: Option<(IpAddr, Option<IpAddr>)>,
}

impl Network {
    /// Ends at the next change.
    pub async fn changed(&mut self, dialer: &Dialer) -> Change {
        loop {
            if let Some(change) = self.look(dialer) {
                return change;
            }
            let before = SystemTime::now();
            sleep(LOOK).await;
            if before.elapsed().is_ok_and(|passed| passed > LOOK + SUSPEND) {
                return Change::Resumed;
            }
        }
    }

    fn look(&mut self, dialer: &Dialer) -> Option<Change> {
        let relay = dialer.last_address()?;
        let source = match source_address(relay) {
            // That says nothing of the route.
            Err(error) if relayd_common::shortage::is_shortage(&error) => return None,
            source => source.ok(),
        };
        let earlier = match self.route.replace((relay.ip(), source)) {
            Some((earlier_relay, earlier)) if earlier_relay == relay.ip() => earlier,
            // The route may have changed since the connection, before this first look.
            _ => Some(dialer.last_source()?),
        };
        (earlier != source).then_some(Change::Route([earlier, source]))
    }
}
