//! The rows of UDP flows, and which of them have changed.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use aws_lc_rs::digest::{SHA256, digest};
use parking_lot::Mutex;
use relayd_common::UdpPath;
use relayd_sessions::{FlowEvent, FlowListener, Match};
use rusqlite::{Connection, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use super::database::json;

/// Beyond so many changes it is cheaper, and bounded, to store all flows anew.
const MOST_CHANGES: usize = 65_536;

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

/// Names a port's rows. A relay that has another address or hostname than before takes none of them.
pub(crate) fn port_name(service: &str, address: SocketAddr, host: &str) -> String {
    let relay = digest(&SHA256, format!("{address} {host}").as_bytes());
    format!("{service}.{}.{}", address.port(), hex::encode(&relay.as_ref()[..4]))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RowId {
    /// By its VNI. It is stored before it has a flow.
    Endpoint(u32),
    Flow(u64),
}

pub(crate) struct FlowRow {
    port: String,
    state: String,
}

impl FlowRow {
    pub fn new(port: &str, state: &impl Serialize) -> Self {
        Self { port: port.to_owned(), state: json(state) }
    }
}

/// The rows that are out of date.
#[derive(Default)]
pub(crate) struct FlowChanges {
    /// `None` stands for all, as at the start, when the rows are an earlier process's.
    rows: Mutex<Option<BTreeSet<RowId>>>,
    pub noted: Notify,
}

impl FlowChanges {
    pub fn note(&self, id: RowId) {
        self.rows.lock().take_if(|rows| rows.insert(id) && rows.len() > MOST_CHANGES);
        self.noted.notify_one();
    }

    pub fn note_all(&self) {
        self.rows.lock().take();
    }

    pub fn take(&self) -> Option<BTreeSet<RowId>> {
        self.rows.lock().replace(BTreeSet::new())
    }
}

impl FlowListener for FlowChanges {
    fn on_flow(&self, event: FlowEvent<'_>) {
        let (FlowEvent::Opened(flow) | FlowEvent::Changed { after: flow, .. } | FlowEvent::Closed(flow)) =
            event;
        self.note(match flow.legs[0].matches {
            Match::Geneve(vni) => RowId::Endpoint(vni),
            _ => RowId::Flow(flow.id),
        });
    }
}

/// Each port's states.
pub(super) fn load(db: &Connection) -> Result<HashMap<String, Vec<String>>> {
    let mut by_port = HashMap::<_, Vec<_>>::new();
    let mut select = db.prepare("SELECT port, state FROM flows")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        by_port.entry(row.get(0)?).or_default().push(row.get(1)?);
    }
    Ok(by_port)
}

/// `None` removes the row. One that has not changed costs the disk nothing.
pub(super) fn save(db: &Connection, id: RowId, row: Option<FlowRow>) -> Result<()> {
    let id = match id {
        RowId::Endpoint(vni) => -i64::from(vni),
        RowId::Flow(id) => id as i64,
    };
    let upsert = "INSERT INTO flows VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET port = ?2, state = ?3 WHERE state != ?3";
    match row {
        Some(FlowRow { port, state }) => db.prepare_cached(upsert)?.execute((id, port, state)).map(drop),
        None => db.prepare_cached("DELETE FROM flows WHERE id = ?")?.execute([id]).map(drop),
    }
}
