use std::net::SocketAddr;

use tokio::sync::broadcast::{self, error::RecvError};

use crate::NodeKey;

/// Something that happened in a relay.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A DERP client logged in.
    #[non_exhaustive]
    Connected {
        /// The client's key.
        key: NodeKey,
        /// Where it connects from.
        address: SocketAddr,
    },
    /// A DERP connection ended. Each `Connected` is followed by exactly one of these.
    #[non_exhaustive]
    Disconnected {
        /// The client's key.
        key: NodeKey,
        /// Where it connected from.
        address: SocketAddr,
        /// The same label as in the metrics.
        reason: &'static str,
    },
    /// A peer-relay endpoint was made.
    #[non_exhaustive]
    EndpointAllocated {
        /// Its virtual network identifier.
        vni: u32,
    },
    /// A peer-relay endpoint ended.
    #[non_exhaustive]
    EndpointEnded {
        /// Its virtual network identifier.
        vni: u32,
        /// The same label as in the log.
        reason: &'static str,
    },
    /// The subscriber fell behind and lost events.
    #[non_exhaustive]
    Missed {
        /// How many.
        count: u64,
    },
}

/// A subscription to a relay's events. A slow subscriber never holds the relay up.
#[derive(Debug)]
pub struct Events(pub(crate) broadcast::Receiver<Event>);

impl Events {
    /// The next event, or `None` once the relay has shut down. Works on any async runtime.
    pub async fn recv(&mut self) -> Option<Event> {
        translate(self.0.recv().await)
    }

    /// The same for a thread that runs no async runtime.
    pub fn blocking_recv(&mut self) -> Option<Event> {
        translate(self.0.blocking_recv())
    }
}

fn translate(received: Result<Event, RecvError>) -> Option<Event> {
    match received {
        Ok(event) => Some(event),
        Err(RecvError::Lagged(count)) => Some(Event::Missed { count }),
        Err(RecvError::Closed) => None,
    }
}
