//! A client of the admin listener that the options name.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::OnceLock;
use std::time::Duration;

use relayd::Relay;
use relayd_common::limits::admin::REQUEST_TIME;
use relayd_common::text::printable;
use relayd_dial::http_client::{self, HttpClient, HttpError, Method, StatusCode, Via};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout;

use super::door::{self, Door};
use crate::options::Options;
use crate::values::address::from_this_host;
use crate::values::text::ADMIN_TOKEN_VARIABLE;

/// The admin listener's answer to `relayd status` or `relayd doctor`.
const ADMIN_REPLY_BYTES: usize = 256 << 20;
const TOKEN_BYTES: u64 = 4096;
const TOKEN_WAIT: Duration = Duration::from_secs(1);

pub struct Admin {
    pub address: SocketAddr,
    /// Those that may be right, the likeliest first.
    tokens: Vec<String>,
    accepted: OnceLock<String>,
}

fn door_name(admin: SocketAddr) -> String {
    format!("relayd/admin/{}", from_this_host(admin))
}

/// The daemon's side: with it, its own user and root need not say where its state is.
pub fn hand_out_token(relay: &Relay) -> impl Future<Output = ()> {
    let door =
        relay.addresses().admin.and_then(|admin| Door::open(&door_name(admin)).ok()).unwrap_or_default();
    async move {
        loop {
            let mut caller = door.next().await;
            let _ = timeout(TOKEN_WAIT, caller.write_all(relay.admin_token().unwrap_or_default().as_bytes()))
                .await;
        }
    }
}

/// An impostor could only give a wrong one.
fn ask_for_token(admin: SocketAddr) -> Option<String> {
    let stream = door::knock(&door_name(admin)).ok()?;
    stream.set_read_timeout(Some(TOKEN_WAIT)).ok()?;
    io::read_to_string(stream.take(TOKEN_BYTES))
        .ok()
        .filter(|token| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()))
}

impl Admin {
    pub fn of(options: &Options) -> Result<Self, String> {
        let address = options
            .admin
            .0
            .ok_or("the admin listener is off. Give --admin an address, here and in the relay.")?;
        let address = from_this_host(address);
        let find =
            || Vec::from_iter(options.stored_admin_tokens(address).into_iter().chain(ask_for_token(address)));
        let tokens = options.admin_token()?.map_or_else(find, |token| vec![token]);
        Ok(Self { address, tokens, accepted: OnceLock::new() })
    }

    /// The link that opens the status page, once a request has worked.
    pub fn page(&self) -> String {
        let token = self
            .accepted
            .get()
            .map(|token| form_urlencoded::byte_serialize(token.as_bytes()).collect::<String>());
        format!("http://{}/#token={}", self.address, token.unwrap_or_default())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        self.ask(Method::GET, path, String::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: String) -> Result<T, String> {
        self.ask(Method::POST, path, body).await
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: String) -> Result<T, String> {
        let address = self.address;
        let (status, body) = self.exchange(method, path, body).await.map_err(|cause| {
            format!(
                "no relay answers at {address}: {}. Start relayd, or give the --config or --admin that it runs with.",
 cause.to_string().trim_end_matches('.')
            )
        })?;
        let foreign =
            || format!("{address} is not the admin listener of this relayd ({status}). Check --admin.");
        match status {
            StatusCode::OK => serde_json::from_slice(&body).map_err(|_| foreign()),
            StatusCode::UNAUTHORIZED => Err(format!(
                "the relay at {address} wants its admin token. Run this as root or as the relay's user, or give the token with --admin-token-file or {ADMIN_TOKEN_VARIABLE}."
            )),
            _ => Err(serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"]
                .as_str()
                .map_or_else(foreign, printable)),
        }
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Vec<u8>), HttpError> {
        let client = HttpClient::new(http_client::Options {
            via: Via::Direct,
            tls: None,
            timeout: REQUEST_TIME,
            reply_bytes: ADMIN_REPLY_BYTES,
            pool: None,
        })?;
        let mut tokens = self.accepted.get().into_iter().chain(&self.tokens).peekable();
        loop {
            let token = tokens.next();
            let request =
                client.request(method.clone(), format!("http://{}{path}", self.address)).body(body.clone());
            let reply = client
                .fetch(token.into_iter().fold(request, |request, token| request.bearer_auth(token)))
                .await?;
            if reply.status() != StatusCode::UNAUTHORIZED {
                token.map(|token| self.accepted.get_or_init(|| token.clone()));
            } else if tokens.peek().is_some() {
                continue;
            }
            return Ok((reply.status(), reply.into_body().into()));
        }
    }
}
