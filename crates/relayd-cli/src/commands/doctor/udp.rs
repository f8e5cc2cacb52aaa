//! STUN, and a bind and a packet at the peer relay.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use relayd_common::is_private;
use relayd_common::limits::udp::STUN_WAIT;
use relayd_load::{Allocation, PeerPair};
use relayd_wire::allocation::{Request, Response};
use relayd_wire::disco;
use relayd_wire::finding::Severity;
use relayd_wire::key::{DiscoKey, SecretKey};
use relayd_wire::stun::{BindingResponse, STUN_REQUEST_BYTES, TransactionId, binding_request};
use serde::Deserialize;
use serde_json::json;

use super::connect::DOCTOR_ADDRESSES;
use super::derp::{Client, Local};
use super::report::Report;
use crate::values::address::from_this_host;

/// The doctor's tries at one UDP address.
const DOCTOR_ATTEMPTS: usize = 3;

const USUAL_STUN_PORT: u16 = 3478;
const FIREWALL: &str = "Check that the firewall and any port forward let UDP in.";
const HAIRPIN: &str = "Behind NAT a host may not reach its own public address: test from another.";

/// Returns the address that answered.
pub fn check_stun(
    report: &mut Report,
    server: Option<IpAddr>,
    port: Option<u16>,
    local: Option<&Local>,
) -> Option<SocketAddr> {
    let listener = local.and_then(|local| local.status.listeners.stun).map(from_this_host);
    if local.is_some() && listener.is_none() {
        report.skip("STUN", "it is off, so this relay helps no client to find a direct path");
        return None;
    }
    let Some(ip) = server.or(listener.map(|listener| listener.ip())) else {
        report.skip("STUN", "the steps above found no server");
        return None;
    };
    let known_port = port.or(listener.map(|listener| listener.port()));
    let address = SocketAddr::new(ip, known_port.unwrap_or(USUAL_STUN_PORT));
    match ask_stun(address) {
        Ok(mapped) if is_private(mapped.ip()) && !is_private(ip) && local.is_none() => {
            let fix =
                "If you are not on its network, a container gateway hides clients: use the host's network.";
            report.warn("STUN", format!("{address} sees this host at the private address {mapped}. {fix}"));
        }
        Ok(mapped) => report.pass_port("STUN", format!("{address} sees this host at {mapped}")),
        Err(cause) => {
            let (outcome, doubt) = match known_port {
                None => (Severity::Warn, "If STUN is on another port, give --stun-port."),
                _ if listener.is_some_and(|listener| ask_stun(listener).is_ok()) => (Severity::Warn, HAIRPIN),
                _ => (Severity::Fail, "Without STUN clients find no direct path."),
            };
            report.note(outcome, "STUN", format!("{address}: {cause}. {FIREWALL} {doubt}"));
            return None;
        }
    }
    Some(address)
}

fn ask_stun(server: SocketAddr) -> io::Result<SocketAddr> {
    exchange(&socket_for(server)?, server, binding_request)
}

pub fn socket_for(server: SocketAddr) -> io::Result<UdpSocket> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    UdpSocket::bind((any, 0))
}

/// The address at which `server` sees the socket.
pub fn exchange(
    socket: &UdpSocket,
    server: SocketAddr,
    request: fn(TransactionId) -> Vec<u8>,
) -> io::Result<SocketAddr> {
    let id = rand::random();
    let mut reply = [0; STUN_REQUEST_BYTES];
    socket.connect(server)?;
    socket.set_read_timeout(Some(STUN_WAIT))?;
    for _ in 0..DOCTOR_ATTEMPTS {
        socket.send(&request(id))?;
        match socket.recv(&mut reply).map(|length| BindingResponse::parse(&reply[..length])) {
            Ok(Some(response)) if response.id == id => return Ok(response.mapped),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => {}
        }
    }
    Err(io::Error::other("no answer"))
}

/// What came of asking for an endpoint.
#[derive(Default)]
pub struct PeerRelay {
    /// One that it advertises, and that works if any does.
    pub address: Option<SocketAddr>,
    pub pair: Option<PeerPair>,
}

/// What the admin listener and the allocator both say of a new endpoint.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Endpoint {
    server_disco: DiscoKey,
    addr_ports: Vec<SocketAddr>,
    #[serde(rename = "VNI")]
    vni: u32,
}

pub async fn check_peer_relay(
    report: &mut Report,
    client: Option<&mut Client>,
    local: Option<&Local>,
) -> PeerRelay {
    let keys = [(); 2].map(|()| SecretKey::generate());
    let listener = local.and_then(|local| local.status.listeners.peer_relay).map(from_this_host);
    let endpoint = match (local, client) {
        (Some(_), _) if listener.is_none() => Err((Severity::Skip, "it is off".into())),
        (Some(local), _) => {
            let body = json!({ "ClientDisco": keys.each_ref().map(SecretKey::disco_key) }).to_string();
            local.admin.post("/v1/peer-relay/endpoints", body).await.map_err(|cause| (Severity::Fail, cause))
        }
        (None, Some(client)) => {
            ask_allocator(client, &keys).await.map_err(|why| (Severity::Skip, why.into()))
        }
        (None, None) => Err((Severity::Skip, "asking for an endpoint needs a login".into())),
    };
    match endpoint {
        Ok(endpoint) => bind_everywhere(report, &keys, &endpoint, listener),
        Err((outcome, why)) => {
            report.note(outcome, "peer relay", why);
            PeerRelay::default()
        }
    }
}

async fn ask_allocator(client: &mut Client, keys: &[SecretKey; 2]) -> Result<Endpoint, &'static str> {
    let allocator = client.allocator.ok_or("this server offers none over DERP")?;
    let request = Request { clients: keys.each_ref().map(SecretKey::disco_key), generation: 1 };
    let shared = keys[0].shared_with(allocator.as_bytes());
    let mut packet = Vec::new();
    disco::seal(&request.clients[0], &shared, &request.to_bytes(), &mut packet);
    let answer = client.send(client.server, &packet).await.and(client.receive(client.server).await).ok();
    let response = answer.and_then(|packet| Response::parse(&shared.open(disco::split(&packet)?.1)?));
    let Response { server, addresses, vni, .. } = response
        .ok_or("this key gets no endpoint: give a --client-key that does, or run this on the relay's host")?;
    Ok(Endpoint { server_disco: server, addr_ports: addresses, vni })
}

fn bind_everywhere(
    report: &mut Report,
    keys: &[SecretKey; 2],
    endpoint: &Endpoint,
    listener: Option<SocketAddr>,
) -> PeerRelay {
    let Endpoint { server_disco, vni, .. } = *endpoint;
    let bind =
        |address| PeerPair::with_keys(keys, Allocation { address, server_disco, vni }, DOCTOR_ATTEMPTS);
    let addresses = endpoint.addr_ports.iter().take(DOCTOR_ADDRESSES);
    let attempts: Vec<_> = addresses.map(|&address| (address, bind(address).map(drop))).collect();
    let working: Vec<_> =
        attempts.iter().filter(|(_, attempt)| attempt.is_ok()).map(|(address, _)| address.ip()).collect();
    // A host always reaches its own private address, which says nothing of the public one.
    let tried_public = attempts.iter().any(|(address, _)| !is_private(address.ip()));
    let (outcome, doubt) = if working.iter().any(|&ip| !is_private(ip) || !tried_public) {
        (Severity::Skip, "Clients need only one address that works.")
    } else if !working.is_empty() || listener.is_some_and(|listener| bind(listener).is_ok()) {
        (Severity::Warn, HAIRPIN)
    } else {
        (Severity::Fail, "Behind NAT, set advertise to the public address and port.")
    };
    let best = attempts.iter().min_by_key(|(address, attempt)| (attempt.is_err(), is_private(address.ip())));
    let found = PeerRelay {
        address: best.map(|(address, _)| *address),
        pair: best.filter(|(_, attempt)| attempt.is_ok()).and_then(|(address, _)| bind(*address).ok()),
    };
    for (address, attempt) in attempts {
        match attempt {
            Ok(()) => {
                report.pass_port("peer relay", format!("two clients bound at {address}, and a packet passed"))
            }
            Err(cause) => report.note(outcome, "peer relay", format!("{cause} {doubt}")),
        }
    }
    found
}
