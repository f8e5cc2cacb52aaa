//! Takes in the JSON files of format 1.
//!
//! Each file goes in with a mark in one transaction, so a crash at any point counts nothing twice. A start waits only
//! for the flows and the present month. The files go once the database has all of them on the disk.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::restart::FLOWS_AGE;
use relayd_sessions::Who;
use relayd_sessions::ledger::{Month, Usage};
use relayd_wire::status::UsageRow;
use rusqlite::{Connection, Result};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::database::{Database, get, set};
use super::rows;
use super::time::{Now, Stamp};
use crate::Machine;
use crate::base::state_dir::StateDir;

/// How far the clock may have been set back since the flows were stored.
pub(super) const CLOCK_SLACK: Duration = Duration::from_secs(2);

/// The relay's and each tenant's sum for one month, which was written only while a quota was set.
const TOTALS: &str = "usage.json";
const FILE_BYTES: usize = 128 << 20;

#[derive(Deserialize)]
struct Totals {
    year: u16,
    month: u8,
    bytes: u64,
    tenants: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Machines {
    machines: Vec<UsageRow>,
}

#[derive(Deserialize)]
struct FlowsFile {
    written: i64,
    flows: Value,
}

fn month_of(name: &str) -> Option<Month> {
    name.strip_prefix("usage.")?.strip_suffix(".json")?.parse().ok()
}

fn port_of(name: &str) -> Option<&str> {
    name.strip_prefix("flows.")?.strip_suffix(".json")
}

/// Gives a file's contents to `take`, unless that was done before. One that makes no sense is set aside.
fn once<T: DeserializeOwned>(
    db: &Connection,
    state: &StateDir,
    name: &str,
    take: impl FnOnce(T) -> Option<Result<()>>,
) -> Result<()> {
    if get::<bool>(db, name)?.is_some() {
        return Ok(());
    }
    let Some(text) = state.read_up_to(name, FILE_BYTES).transpose() else { return Ok(()) };
    // serde's own message could quote a key.
    let file = text
        .ok()
        .and_then(|text| serde_json::from_str::<Value>(&text).ok())
        .filter(|file| file["format"] == 1);
    match file.and_then(|file| T::deserialize(file).ok()).and_then(take) {
        Some(taken) => taken.and_then(|()| set(db, name, true)),
        None => {
            state.set_aside(name, &[]);
            Ok(())
        }
    }
}

fn take_machines(db: &Connection, state: &StateDir, month: Month) -> Result<()> {
    let add = |UsageRow { tenant, machine, key, bytes }| {
        let who = Who { key, tenant: tenant.map(Arc::from), machine: Some(machine), ..Who::default() };
        rows::add(db, month, &who, bytes.iter().map(|(protocol, &bytes)| (&**protocol, bytes)), Stamp(0))
            .map(drop)
    };
    once(db, state, &format!("usage.{month}.json"), |file: Machines| {
        Some(file.machines.into_iter().try_for_each(add))
    })
}

/// What the totals have beyond the machines' sum goes to a machine that stands for the unknown.
fn add_unattributed(db: &Connection, month: Month, totals: Totals) -> Result<()> {
    let mut counted = Usage::default();
    rows::scan(db, month, false, |who, bytes| counted.add(&who, &[], bytes))?;
    let mut missing = totals.bytes.saturating_sub(counted.relay);
    let lacking = totals.tenants.iter().map(|(tenant, bytes)| {
        (
            Some(tenant.as_str().into()),
            bytes.saturating_sub(counted.tenants.get(&**tenant).copied().unwrap_or(0)),
        )
    });
    for (tenant, bytes) in lacking.chain([(None, u64::MAX)]) {
        let who = Who { tenant, machine: Some(Machine::new("(unattributed)", None, &[])), ..Who::default() };
        rows::add(db, month, &who, [("unknown", bytes.min(missing))].into_iter(), Stamp(0))?;
        missing = missing.saturating_sub(bytes);
    }
    Ok(())
}

pub(super) fn take_month(db: &Connection, state: &StateDir, month: Month) -> Result<()> {
    take_machines(db, state, month)?;
    once(db, state, TOTALS, |totals: Totals| {
        let month = format!("{}-{}", totals.year, totals.month).parse().ok()?;
        Some(take_machines(db, state, month).and_then(|()| add_unattributed(db, month, totals)))
    })
}

pub(super) fn take_all_months(db: &Connection, state: &StateDir) -> Result<()> {
    state.names().filter_map(|name| month_of(&name)).try_for_each(|month| take_month(db, state, month))
}

pub(super) fn take_flows(db: &Connection, state: &StateDir, now: Now) -> Result<()> {
    for name in state.names() {
        let Some(port) = port_of(&name) else { continue };
        once(db, state, &name, |FlowsFile { written, flows }| {
            let ages = -(CLOCK_SLACK.as_millis() as i64)..=FLOWS_AGE.as_millis() as i64;
            let ids = flows["last_vni"].as_u64().zip(flows["last_lamport_id"].as_u64());
            let states = if ages.contains(&now.wall.saturating_sub(written)) {
                one_by_one(flows)?
            } else {
                Vec::new()
            };
            let add = |state: &Value| {
                db.prepare_cached("INSERT INTO flows (port, state) VALUES (?, ?)")?
                    .execute((port, state.to_string()))
                    .map(drop)
            };
            Some(
                ids.iter()
                    .try_for_each(|ids| set(db, port, ids))
                    .and_then(|()| states.iter().try_for_each(add)),
            )
        })?;
    }
    Ok(())
}

/// Gives each flow what the file had once for all of them.
fn one_by_one(mut flows: Value) -> Option<Vec<Value>> {
    if let Value::Array(hub_sessions) = flows {
        return Some(hub_sessions);
    }
    let all = flows.as_object_mut()?;
    let Value::Array(mut each) = all.remove("endpoints").or_else(|| all.remove("sessions"))? else {
        return None;
    };
    for flow in each.iter_mut().filter_map(Value::as_object_mut) {
        if let Some(place) = flow.get("server").and_then(Value::as_u64) {
            flow.insert("server".into(), flows["server_keys"][place as usize].clone());
        } else {
            flow.insert("target_name".into(), flows["target"].clone());
            flow.insert("any_udp".into(), flows["any_udp"].clone());
        }
    }
    Some(each)
}

/// Takes in the rest, and removes what has been taken in.
pub(super) fn finish(database: &mut Database) -> std::result::Result<(), String> {
    let Some(state) = database.state.clone() else { return Ok(()) };
    let is_old = |name: &String| name == TOTALS || month_of(name).is_some() || port_of(name).is_some();
    for name in Vec::from_iter(state.names().filter(is_old)) {
        let is_taken = database.write(|db| {
            month_of(&name).iter().try_for_each(|&month| take_month(db, &state, month))?;
            get::<bool>(db, &name)
        })?;
        if is_taken.is_some() {
            database.sync()?;
            state.remove(&name);
            port_of(&name).inspect(|port| state.remove(&format!(".flows.{port}.lock")));
        }
    }
    Ok(())
}
