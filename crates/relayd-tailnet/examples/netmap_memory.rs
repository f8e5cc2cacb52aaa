//! Prints the peak memory of a process that reads a netmap of 10,000 peers. Linux only.

use std::error::Error;
use std::io::{self, BufWriter, Write};

use serde_json::{Value, json};

const PEERS: u32 = 10_000;

fn node(id: u32) -> Value {
    let addresses = [format!("100.64.{}.{}/32", id / 256, id % 256), format!("fd7a:115c:a1e0::{id:x}/128")];
    let service = json!({"Proto": "peerapi4", "Port": 40_000});
    json!({
        "ID": id, "StableID": format!("n{id:012}CNTRL"), "Name": format!("host-{id}.example.ts.net."), "User": id,
        "Key": format!("nodekey:{id:064x}"), "DiscoKey": format!("discokey:{id:064x}"),
        "Machine": format!("mkey:{id:064x}"), "KeyExpiry": "2100-01-01T00:00:00Z",
        "Addresses": addresses, "AllowedIPs": addresses, "Endpoints": vec!["[2001:db8:1:2:3:4:5:6]:41641"; 8],
        "Hostinfo": {"OS": "linux", "Hostname": format!("host-{id}"), "Services": vec![service; 10]},
        "HomeDERP": 1, "Cap": 130, "Online": true, "MachineAuthorized": true, "Tags": ["tag:server"],
        "Created": "2025-01-01T00:00:00.123456789Z", "LastSeen": "2025-01-01T00:00:00.123456789Z",
    })
}

fn send(mut out: impl Write) -> io::Result<()> {
    write!(out, r#"{{"Node":{},"Peers":[{}"#, node(0), node(1))?;
    (2..=PEERS).try_for_each(|id| write!(out, ",{}", node(id)))?;
    write!(out, "]}}")?;
    out.flush()
}

fn main() -> Result<(), Box<dyn Error>> {
    let receive = || -> Result<_, Box<dyn Error>> {
        let (reader, writer) = io::pipe()?;
        std::thread::spawn(|| send(BufWriter::new(writer)));
        Ok(relayd_tailnet::read_netmap(reader)?)
    };
    // After a reconnect the old netmap is in force while the new one is read.
    let netmaps = [receive()?, receive()?];
    let status = std::fs::read_to_string("/proc/self/status")?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    let peers = netmaps[1].peer_count();
    let bytes = node(PEERS).to_string().len();
    println!("two netmaps of {peers} peers, {bytes} bytes of JSON a peer: peak {}", peak.trim());
    Ok(())
}
