//! Many clients that log in at once, as they do when a relay comes back.

use std::time::{Duration, Instant};

use relayd_dial::{Dialer, Transport};
use relayd_wire::key::SecretKey;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::Error;

/// The clients that got in stay connected, and silent, until this is dropped.
pub struct Storm {
    pub failures: Vec<relayd_dial::Error>,
    /// Until the last client was in or had failed.
    pub elapsed: Duration,
    clients: Vec<Transport>,
    _runtime: Runtime,
}

impl Storm {
    /// Each client has a new key and tries once.
    pub fn log_in(dialer: &Dialer, clients: usize) -> Result<Self, Error> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut logins = JoinSet::new();
        let start = Instant::now();
        for _ in 0..clients {
            let dialer = dialer.clone();
            logins.spawn_on(async move { dialer.dial(&SecretKey::generate()).await }, runtime.handle());
        }
        let mut clients = Vec::new();
        let mut failures = Vec::new();
        for login in runtime.block_on(logins.join_all()) {
            match login {
                Ok((stream, _)) => clients.push(stream),
                Err(error) => failures.push(error),
            }
        }
        Ok(Self { failures, elapsed: start.elapsed(), clients, _runtime: runtime })
    }

    pub fn admitted(&self) -> usize {
        self.clients.len()
    }
}
