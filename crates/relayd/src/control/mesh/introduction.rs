//! What a server tells those who have its mesh key: its DERP map entry and its certificate.
//!
//! It is a page of the DERP listener, sealed with the mesh key and holding the asker's challenge. So it can be asked for before anything is
//! trusted, and the key is shown to nobody.

use std::net::SocketAddr;

use relayd_common::limits::derp::LOGIN;
use relayd_common::limits::mesh::ADDRESSES_PER_PEER;
use relayd_dial::http_client::{self, HttpClient, Method, StatusCode, Via};
use relayd_dial::{ServerUrl, Trust};
use relayd_wire::derp::{MeshKey, open_info, seal_info};
use serde::{Deserialize, Serialize};

use crate::api::Pinned;
use crate::config::{MeshOptions, MeshPeer};
use crate::{DerpMap, Error, ErrorKind};

pub(crate) const PATH: &str = "/derp/introduction";
const CHALLENGE_DIGITS: usize = 32;
const PAGE_BYTES: usize = 64 << 10;

#[derive(Deserialize, Serialize)]
pub(crate) struct Introduction {
    pub entry: DerpMap,
    /// Its newest self-signed certificate.
    pub pinned: Option<Pinned>,
    pub challenge: String,
}

/// A line for each key. `None` unless there is one, and a challenge.
pub(crate) fn page(introduction: &Introduction, keys: &[MeshKey]) -> Option<String> {
    let line = |key: &MeshKey| hex::encode(seal_info(&key.shared(), introduction)) + "\n";
    (introduction.challenge.len() == CHALLENGE_DIGITS && !keys.is_empty())
        .then(|| keys.iter().map(line).collect())
}

pub(crate) enum Failure {
    /// It is up, and no server of this region.
    OtherKey,
    NoAnswer(String),
}

pub(crate) async fn ask(
    url: &ServerUrl,
    address: SocketAddr,
    keys: &[MeshKey],
) -> Result<Introduction, Failure> {
    let no_answer = |cause: &dyn ToString| Failure::NoAnswer(cause.to_string());
    let tls = Some(Trust::Anything.client_config().map_err(|error| no_answer(&error))?);
    let options = http_client::Options {
        via: Via::At(address),
        tls,
        timeout: LOGIN / 2,
        reply_bytes: PAGE_BYTES,
        pool: None,
    };
    let client = HttpClient::new(options).map_err(|error| no_answer(&error))?;
    let challenge = hex::encode(rand::random::<[u8; CHALLENGE_DIGITS / 2]>());
    // A name is only for the server to choose its certificate by. An address would be dialled as it is.
    let host = if url.host.parse::<std::net::IpAddr>().is_ok() {
        address.ip().to_string()
    } else {
        url.host.clone()
    };
    let request =
        client.request(Method::GET, format!("{}{PATH}?{challenge}", ServerUrl { host, ..url.clone() }));
    let reply = client.fetch(request).await.map_err(|error| no_answer(&error))?;
    let boxes: Vec<_> = reply
        .body()
        .split(|&byte| byte == b'\n')
        .filter_map(|line| hex::decode(line).ok())
        .filter(|it| !it.is_empty())
        .collect();
    if reply.status() != StatusCode::OK || boxes.is_empty() {
        return Err(no_answer(&"it is no relayd with a mesh key"));
    }
    let opened = keys
        .iter()
        .map(MeshKey::shared)
        .find_map(|key| boxes.iter().find_map(|sealed| open_info(&key, sealed)));
    opened.filter(|it: &Introduction| it.challenge == challenge).ok_or(Failure::OtherKey)
}

/// The entries of the servers at every address of these peers.
pub(crate) async fn gather(
    MeshOptions { keys, peers }: &MeshOptions,
    region: u32,
) -> Result<Vec<DerpMap>, Error> {
    let mut entries = Vec::new();
    for MeshPeer { url, dial_host, .. } in peers {
        let failed = |problem: String| Error::new(ErrorKind::Unavailable, format!("{dial_host}: {problem}"));
        let addresses = tokio::net::lookup_host((dial_host.as_str(), url.port)).await;
        for address in
            addresses.map_err(|cause| failed(format!("{cause}; check the name")))?.take(ADDRESSES_PER_PEER)
        {
            let entry = match ask(url, address, keys).await {
                Ok(introduction) => introduction.entry,
                Err(Failure::OtherKey) => {
                    return Err(failed(format!("{address} has another mesh key; give all the same")));
                }
                Err(Failure::NoAnswer(cause)) => {
                    return Err(failed(format!("{address} gives no entry: {cause}; start it first")));
                }
            };
            if entry.region != region {
                return Err(failed(format!(
                    "{address} is in region {}, and not {region}; give all the same region-id",
                    entry.region
                )));
            }
            entries.push(entry);
        }
    }
    Ok(entries)
}
