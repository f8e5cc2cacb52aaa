//! One UDP port's flows in the state directory.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use relayd_common::limits::restart::{CLOCK_SLACK, FLOWS_FILE_AGE, FLOWS_FILE_BYTES};
use relayd_common::{Moment, UdpPath};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::state_dir::StateDir;
use crate::Error;
use crate::api::storage;

const FORMAT: u32 = 1;

#[derive(Deserialize, Serialize)]
struct Stored<T> {
    format: u32,
    written: WallTime,
    flows: T,
}

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

/// Milliseconds since 1970. A [`Moment`] means nothing to another process.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct WallTime(pub u64);

/// Both clocks, read together.
#[derive(Clone, Copy)]
pub(crate) struct Now {
    pub moment: Moment,
    pub wall: WallTime,
}

impl Now {
    pub fn at(moment: Moment) -> Self {
        Self {
            moment,
            wall: WallTime(
                SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
            ),
        }
    }

    pub fn to_wall(self, moment: Moment) -> WallTime {
        let later = self.wall.0 + moment.since(self.moment).as_millis() as u64;
        WallTime(later.saturating_sub(self.moment.since(moment).as_millis() as u64))
    }

    pub fn to_moment(self, wall: WallTime) -> Moment {
        let span = |from: WallTime, to: WallTime| Duration::from_millis(to.0.saturating_sub(from.0));
        self.moment + span(self.wall, wall) - span(wall, self.wall)
    }

    /// The same for what has happened, and so cannot lie ahead.
    pub fn to_past(self, wall: WallTime) -> Moment {
        self.to_moment(wall).min(self.moment)
    }
}

/// A [`UdpPath`]: the remote address and the local one.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub(crate) struct StoredPath(SocketAddr, Option<IpAddr>);

impl From<UdpPath> for StoredPath {
    fn from(path: UdpPath) -> Self {
        Self(path.remote, path.local)
    }
}

impl From<StoredPath> for UdpPath {
    fn from(StoredPath(remote, local): StoredPath) -> Self {
        Self { remote, local }
    }
}

pub(crate) struct FlowFile {
    state: StateDir,
    name: String,
    writer: Mutex<Writer>,
}

#[derive(Default)]
struct Writer {
    /// Keeps another relay with the same address and name, in another namespace, away from the file.
    lock: Option<File>,
    has_flows: bool,
    is_failing: bool,
    is_closed: bool,
}

impl Writer {
    /// Returns whether the lock was held.
    fn release(&mut self) -> bool {
        // Closing is not enough while a child of the embedding program, between fork and exec, has a copy.
        self.lock.take().map(|file| file.unlock()).is_some()
    }
}

/// What a file held.
pub(crate) struct Loaded<T> {
    pub flows: T,
    /// Its flows must not come back, but its counters still tell what was given out.
    pub is_stale: bool,
}

impl FlowFile {
    /// Two relays that share a directory differ in their address or their name, and so in their files.
    pub fn new(state: StateDir, service: &str, address: SocketAddr, host: &str) -> Self {
        let relay = digest(&SHA256, format!("{address} {host}").as_bytes());
        let name = format!("flows.{service}.{}.{}", address.port(), hex::encode(&relay.as_ref()[..4]));
        Self { state, name, writer: Mutex::default() }
    }

    fn file_name(&self) -> String {
        format!("{}.json", self.name)
    }

    fn claim(&self, writer: &mut Writer) -> Result<(), Error> {
        if writer.lock.is_none() {
            writer.lock = Some(self.state.hold(&format!(".{}.lock", self.name))?);
        }
        Ok(())
    }

    /// Any fault costs a warning and the flows.
    pub fn load<T: DeserializeOwned>(&self, now: Now) -> Option<Loaded<T>> {
        self.read(now)
            .inspect_err(|error| tracing::warn!("starting without the stored flows: {error}"))
            .ok()?
    }

    fn read<T: DeserializeOwned>(&self, now: Now) -> Result<Option<Loaded<T>>, Error> {
        let name = self.file_name();
        let Some(text) = self.state.read_up_to(&name, FLOWS_FILE_BYTES)? else { return Ok(None) };
        let mut writer = self.writer.lock();
        self.claim(&mut writer)?;
        writer.has_flows = true;
        let path = self.state.path().join(name);
        let stored = serde_json::from_str::<Stored<T>>(&text).ok().filter(|stored| stored.format == FORMAT);
        let Some(Stored { written, flows, .. }) = stored else {
            // serde's own message could quote a key.
            let is_newer = serde_json::from_str(&text).is_ok_and(|Versioned { format }| format > FORMAT);
            let cause = if is_newer { "is from a newer relayd" } else { "is damaged" };
            return Err(storage(format!("{} {cause}, and will be replaced", path.display())));
        };
        let written = now.to_moment(written);
        let is_stale = now.moment.since(written) > FLOWS_FILE_AGE || written > now.moment + CLOCK_SLACK;
        if is_stale {
            tracing::warn!("starting without the stored flows: by the clock, {} is stale", path.display());
        }
        Ok(Some(Loaded { flows, is_stale }))
    }

    /// Waits for the disk. `gather` gives the flows and says whether there are any. After `is_last` nothing more is
    /// written. A failure stops no traffic. Returns whether to come back to it though nothing changes.
    pub fn save<T: Serialize>(&self, now: Now, is_last: bool, gather: impl FnOnce() -> (T, bool)) -> bool {
        let mut writer = self.writer.lock();
        if std::mem::replace(&mut writer.is_closed, is_last) {
            writer.is_closed = true;
            return false;
        }
        let (flows, has_flows) = gather();
        if has_flows || writer.has_flows {
            let text = serde_json::to_string(&Stored { format: FORMAT, written: now.wall, flows });
            let written = self.claim(&mut writer).and_then(|()| {
                self.state.replace(&self.file_name(), &text.map_err(|error| storage(error.to_string()))?)
            });
            match (&written, std::mem::replace(&mut writer.is_failing, written.is_err())) {
                (Err(error), false) => tracing::warn!("{error}. Until then a restart interrupts UDP flows."),
                (Ok(()), true) => tracing::info!("flows are being stored again"),
                _ => {}
            }
            if written.is_err() && writer.lock.is_some() {
                // On a full disk the old file would bring back what has ended since.
                self.state.remove(&self.file_name());
            }
            writer.has_flows = has_flows;
        }
        if is_last {
            writer.release();
        }
        has_flows
    }

    /// For a port that a reload has removed.
    pub fn remove(&self) {
        let mut writer = self.writer.lock();
        writer.is_closed = true;
        if writer.release() {
            self.state.remove(&self.file_name());
        }
    }
}
