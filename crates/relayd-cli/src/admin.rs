//! A client of the admin listener that the options name.

use std::error::Error;
use std::net::SocketAddr;

use http_body_util::{BodyExt, Limited};
use hyper::header::{AUTHORIZATION, HOST};
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use relayd_common::limits::admin::REQUEST_TIME;
use relayd_common::limits::operator::ADMIN_REPLY_BYTES;
use relayd_common::text::printable;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::address::from_this_host;
use crate::config::ADMIN_TOKEN_VARIABLE;
use crate::options::Options;
use crate::settings;

pub struct Admin {
    pub address: SocketAddr,
    token: Option<String>,
}

impl Admin {
    pub fn of(options: &Options) -> Result<Self, String> {
        let address = options
            .admin
            .0
            .ok_or("the admin listener is off. Give --admin an address, here and in the relay.")?;
        Ok(Self { address: from_this_host(address), token: settings::admin_token(options)? })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T, String> {
        self.ask(Method::GET, path, String::new()).await
    }

    pub async fn post<T: DeserializeOwned>(&self, path: &str, body: String) -> Result<T, String> {
        self.ask(Method::POST, path, body).await
    }

    async fn ask<T: DeserializeOwned>(&self, method: Method, path: &str, body: String) -> Result<T, String> {
        let address = self.address;
        let answer = timeout(REQUEST_TIME, self.exchange(method, path, body)).await;
        let (status, body) = answer.unwrap_or_else(|late| Err(late.into())).map_err(|cause| {
            format!(
                "no relay answers at {address}: {cause}. Start relayd, or give the --config or --admin that it runs with."
            )
        })?;
        let foreign =
            || format!("{address} is not the admin listener of this relayd ({status}). Check --admin.");
        match status {
            StatusCode::OK => serde_json::from_slice(&body).map_err(|_| foreign()),
            StatusCode::UNAUTHORIZED => Err(format!(
                "the relay at {address} wants its admin token. Give it with --admin-token-file or {ADMIN_TOKEN_VARIABLE}."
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
    ) -> Result<(StatusCode, Vec<u8>), Box<dyn Error + Send + Sync>> {
        let mut request = Request::builder().method(method).uri(path).header(HOST, self.address.to_string());
        if let Some(token) = &self.token {
            request = request.header(AUTHORIZATION, format!("Bearer {token}"));
        }
        let stream = TokioIo::new(TcpStream::connect(self.address).await?);
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
        tokio::spawn(connection);
        let (head, body) = sender.send_request(request.body(body)?).await?.into_parts();
        Ok((head.status, Limited::new(body, ADMIN_REPLY_BYTES).collect().await?.to_bytes().into()))
    }
}
