//! What the benchmarks share.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use criterion::Criterion;
use relayd::{Builder, DiscoKey, NodeKey, Relay};
use relayd_common::Moment;
use relayd_dial::{Dialer, Trust};
use relayd_load::Allocation;
use relayd_sessions::{Connection, Route, Table};

pub type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

pub const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

/// Runs criterion benchmarks, for about two seconds each unless the command line says otherwise.
pub fn measure(benchmarks: impl FnOnce(&mut Criterion) -> Result) -> Result {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_millis(1500))
        .sample_size(30)
        .nresamples(10_000)
        .configure_from_args();
    benchmarks(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}

/// Puts a connection with a new key into the table.
pub fn join(table: &Table, slot: usize) -> Arc<Connection> {
    let account = table.account(NodeKey::from_bytes(rand::random()), None);
    let connection = Connection::new(account.clone(), Route::new(0, slot, 0), LOOPBACK, Moment::START);
    account.join(connection.clone());
    connection
}

/// A relay with one shard, on loopback.
pub fn local_relay() -> Builder {
    Relay::builder().derp(LOOPBACK).peer_relay(LOOPBACK).shards(1)
}

/// A relay's DERP URL, followed by its pin if it has one.
pub fn describe(relay: &Relay) -> Result<String> {
    let address = relay.addresses().derp.ok_or("the relay serves no DERP")?;
    Ok(match relay.derp_map()?.pin() {
        Some(pin) => format!("https://{address} {pin}"),
        None => format!("http://{address}"),
    })
}

/// Reads what [`describe`] wrote.
pub fn dialer(description: &str) -> Result<Dialer> {
    Ok(match description.split_once(' ') {
        Some((url, pin)) => Dialer::new(url.parse()?, &Trust::Pin(pin.parse()?))?,
        None => Dialer::new(description.parse()?, &Trust::Roots { ca_file: None })?,
    })
}

pub fn allocate(relay: &Relay, [a, b]: [DiscoKey; 2]) -> Result<Allocation> {
    let endpoint = relay.allocate(a, b)?;
    let address = *endpoint.addresses.first().ok_or("the peer relay advertises no address")?;
    Ok(Allocation { address, server_disco: endpoint.server_disco, vni: endpoint.vni })
}
