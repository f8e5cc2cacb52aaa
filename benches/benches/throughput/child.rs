//! relayd as a child: this same program, which prints where it listens, answers one query a line in
//! JSON, and ends when its input does.

use std::alloc::System;
use std::collections::HashMap;
use std::time::Duration;

use relayd::{Io, KernelForwarding, Ktls, Relay, Tls};
use relayd_benches::{Result, allocate, describe, local_relay};
use relayd_load::Allocation;
use serde::{Deserialize, Serialize};
use serde_json::json;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

pub const MESH_KEY: &str = "1111111111111111111111111111111111111111111111111111111111111111";

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub uring: bool,
    pub ktls: bool,
    pub tls: bool,
    pub shards: usize,
    pub mesh_with: Option<String>,
    pub forward_to: Option<std::net::SocketAddr>,
    pub on_wire: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Query {
    /// For two disco keys: the address, the server's disco key and the VNI.
    Endpoint(String, String),
    /// The address of the hub, and of the forwarded port if there is one.
    WireGuard,
    /// The shard of each node key.
    Shards,
    /// The allocations made and the packets forwarded over this time.
    Allocations(Duration),
}

pub fn start(setup: Setup) -> Result<Relay> {
    let loopback = ([127, 0, 0, 1], 0).into();
    let mut builder = local_relay()
        .admit_anyone(true)
        .mesh_key(MESH_KEY)
        .shards(setup.shards)
        .io(if setup.uring { Io::Uring } else { Io::Epoll })
        .tls(if setup.tls { Tls::SelfSigned } else { Tls::Off })
        .wireguard_hub(loopback);
    if let Some(peer) = &setup.mesh_with {
        builder = builder.mesh_with(peer);
    }
    for (pair, side) in (0..crate::wireguard::PAIRS).flat_map(|pair| [(pair, 0), (pair, 1)]) {
        builder = builder.wireguard_peer(
            pair.to_string(),
            relayd_wire::wireguard::key_text(&crate::wireguard::member_key(pair, side)),
        );
    }
    if let Some(target) = setup.forward_to {
        builder = builder.wireguard_forward(loopback, target.to_string());
    }
    if setup.on_wire {
        let address = (crate::wire::RELAY_HOST, 0).into();
        builder = builder.derp(address).peer_relay(address).kernel_forwarding(KernelForwarding::On);
    }
    Ok(builder.ktls(if setup.ktls { Ktls::On } else { Ktls::Off }).start()?)
}

pub fn serve(setup: Setup) -> Result {
    let relay = start(setup)?;
    println!("{}", describe(&relay)?);
    for line in std::io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Query::Endpoint(a, b) => {
                let Allocation { address, server_disco, vni } = allocate(&relay, [a.parse()?, b.parse()?])?;
                json!((address, server_disco.to_string(), vni))
            }
            Query::WireGuard => json!((
                relay.addresses().wireguard_hub,
                relay.sessions().forwarded_ports.first().map(|port| port.listen)
            )),
            Query::Shards => {
                let clients = relay.sessions().clients.into_iter();
                json!(clients.map(|client| (client.key.to_string(), client.shard)).collect::<HashMap<_, _>>())
            }
            Query::Allocations(time) => {
                // Reading the relay's counters allocates, so it stays outside the count.
                let packets = forwarded(&relay);
                let before = ALLOCATOR.stats();
                std::thread::sleep(time);
                let made = ALLOCATOR.stats() - before;
                json!((made.allocations + made.reallocations, forwarded(&relay) - packets))
            }
        };
        println!("{answer}");
    }
    Ok(())
}

fn forwarded(relay: &Relay) -> u64 {
    let stats = relay.stats();
    stats.derp_sent.packets + stats.peer_relay_forwarded.packets
}
