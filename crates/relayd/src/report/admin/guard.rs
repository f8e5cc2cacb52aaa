//! What the admin listener takes from a stranger: headers, which say who may use it, and bodies.

use std::net::IpAddr;

use aws_lc_rs::digest::{SHA256, digest};
use hyper::HeaderMap;
use hyper::header::{AUTHORIZATION, HOST, ORIGIN};
use hyper::http::uri::Authority;
use parking_lot::RwLock;
use relayd_wire::status::ADMIN_TOKEN_FILE;
use subtle::ConstantTimeEq;

use crate::base::state_dir::StateDir;
use crate::config::AdminOptions;

/// The operator's token, or else the relay's own. A reload can replace it.
pub(crate) struct Token {
    in_force: RwLock<Option<String>>,
    state: Option<StateDir>,
    /// For when there is no file.
    random: String,
}

impl Token {
    pub fn new(options: Option<&AdminOptions>, state: Option<StateDir>) -> Self {
        let token =
            Self { in_force: RwLock::default(), state, random: hex::encode(rand::random::<[u8; 32]>()) };
        token.replace(options);
        token
    }

    pub fn replace(&self, options: Option<&AdminOptions>) {
        let token = options.map(|options| options.token.clone().unwrap_or_else(|| self.own()));
        *self.in_force.write() = token;
    }

    /// A fault costs the relay's commands their way in, and stops no traffic.
    fn own(&self) -> String {
        let Some(state) = &self.state else { return self.random.clone() };
        let stored =
            state.read_or_create(ADMIN_TOKEN_FILE, || Ok(format!("{}\n", self.random))).and_then(|text| {
                let is_word =
                    !text.trim().is_empty() && text.trim().bytes().all(|byte| byte.is_ascii_graphic());
                if is_word {
                    Ok(text)
                } else {
                    Err(state.damaged(ADMIN_TOKEN_FILE, "it is not one word", "a new token"))
                }
            });
        let stored =
            stored.inspect_err(|error| tracing::warn!("{error}. Until then nobody can use the admin API."));
        stored.map_or_else(|_| self.random.clone(), |text| text.trim().to_owned())
    }

    pub fn get(&self) -> Option<String> {
        self.in_force.read().clone()
    }
}

pub(super) fn has_token(headers: &HeaderMap, token: &str) -> bool {
    let credentials = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    // Comparing digests hides the token's length too.
    let hash = |text: &str| digest(&SHA256, text.as_bytes());
    credentials.is_some_and(|(scheme, given)| {
        scheme.eq_ignore_ascii_case("bearer")
            && hash(given.trim()).as_ref().ct_eq(hash(token).as_ref()).into()
    })
}

/// For what needs no token on loopback: a web page in a browser on this host can reach that too.
/// A page cannot forge these headers, and other clients send no Origin or Sec-Fetch-Site.
pub(super) fn refuse_web_pages(headers: &HeaderMap) -> Result<(), &'static str> {
    let host = headers.get(HOST).map(|host| host.as_bytes());
    // A page whose own name has been rebound to 127.0.0.1 is same-origin, but still sends that name.
    if host.is_some_and(|host| !names_loopback(host)) {
        return Err(
            "without a token the Host must be localhost or a loopback address; use one, or send the token",
        );
    }
    let own_origin = |origin: &[u8]| host.is_some() && origin.strip_prefix(b"http://") == host;
    let foreign = headers.get_all(ORIGIN).iter().any(|origin| !own_origin(origin.as_bytes()))
        || headers.get_all("sec-fetch-site").iter().any(|site| site != "same-origin" && site != "none");
    if foreign {
        Err("another site's page may not use the admin listener; type its address instead")
    } else {
        Ok(())
    }
}

pub(super) fn requested_pair(body: &[u8]) -> Result<[crate::DiscoKey; 2], String> {
    #[derive(serde::Deserialize)]
    struct Request {
        #[serde(rename = "ClientDisco")]
        pair: [crate::DiscoKey; 2],
    }
    serde_json::from_str(&relayd_common::text::decode_lossy(body))
        .map(|Request { pair }| pair)
        .map_err(|cause| format!(r#"{cause}; send {{"ClientDisco":["discokey:<hex>","discokey:<hex>"]}}"#))
}

fn names_loopback(host: &[u8]) -> bool {
    Authority::try_from(host).is_ok_and(|authority| {
        let name = authority.host();
        name.eq_ignore_ascii_case("localhost") || name.trim_matches(['[', ']']).parse().is_ok_and(is_loopback)
    })
}

fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

#[cfg(test)]
mod fuzz {
    use super::*;

    #[test]
    fn headers_and_bodies() {
        let body = format!(r#"{{"ClientDisco":["discokey:{0}","discokey:{0}"]}}"#, "ab".repeat(32));
        relayd_fuzz::bytes(
            &[b"localhost:1", b"[::ffff:127.0.0.1]", b"Bearer sesame", body.as_bytes()],
            |bytes| {
                let text = String::from_utf8_lossy(bytes).to_lowercase();
                assert!(requested_pair(bytes).is_err() || text.contains('['));
                let Ok(value) = hyper::header::HeaderValue::from_bytes(bytes) else { return };
                let headers = HeaderMap::from_iter([(HOST, value.clone()), (AUTHORIZATION, value)]);
                assert!(!has_token(&headers, "sesame") || text.contains("sesame"));
                assert!(
                    refuse_web_pages(&headers).is_err()
                        || ["localhost", "127.", ":"].iter().any(|part| text.contains(part))
                );
            },
        );
    }
}
