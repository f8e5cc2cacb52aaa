//! Exchanges an OAuth client secret for an auth key, as `oauthkey.resolveAuthKey` does.

use std::fmt::Display;
use std::time::Duration;

use http::StatusCode;
use relayd_dial::ServerUrl;
use relayd_dial::http_client::{HttpClient, Method, RequestBuilder, Url};
use serde_json::{Value, json};

use crate::config::{self, Config};
use crate::control::{self, status_text};
use crate::fault::{Fault, Kind};

/// How long an auth key lasts that was made with an OAuth client secret.
const OAUTH_KEY_LIFETIME: Duration = Duration::from_secs(60 * 60);

pub const PREFIX: &str = "tskey-client-";
const TAILSCALE_API: &str = "https://api.tailscale.com";

#[derive(Debug, PartialEq)]
pub struct OAuthClient {
    pub api: Url,
    /// Off unless asked for, unlike upstream: an ephemeral relay would be deleted whenever it is down for long.
    pub ephemeral: bool,
    pub preauthorized: bool,
}

impl OAuthClient {
    /// `attributes` is what follows `?` in the secret.
    pub fn new(attributes: &str, tags: &[String], control: &ServerUrl) -> Result<Self, String> {
        if tags.is_empty() {
            return Err("an OAuth client secret needs tags. Set advertise-tags, such as to tag:relay.".into());
        }
        // Another control server's secret must not go to Tailscale.
        let is_hosted = control.host.ends_with(".tailscale.com");
        let mut api = if is_hosted { TAILSCALE_API.into() } else { control.to_string() };
        let mut ephemeral = false;
        let mut preauthorized = false;
        let wrong = "after its ?, an OAuth client secret takes only ephemeral=true|false, \
                     preauthorized=true|false and baseURL=https://HOST, joined by &.";
        for (name, value) in form_urlencoded::parse(attributes.as_bytes()) {
            match &*name {
                "ephemeral" => ephemeral = boolean(&value).ok_or(wrong)?,
                "preauthorized" => preauthorized = boolean(&value).ok_or(wrong)?,
                "baseURL" => api = value.into_owned(),
                _ => return Err(wrong.into()),
            }
        }
        let api =
            Url::parse(&api).ok().filter(|url| matches!(url.scheme(), "https" | "http")).ok_or(wrong)?;
        Ok(Self { api, ephemeral, preauthorized })
    }

    /// A new key that is good for one registration.
    pub async fn auth_key(&self, secret: &str, config: &Config) -> Result<String, Fault> {
        let client = config::client(config, self.api.scheme() == "https").map_err(unreachable)?;
        let api = self.api.as_str().trim_end_matches('/');
        let id = secret.trim_start_matches(PREFIX).split_once('-').map_or("relayd", |(id, _)| id);
        let grant = [("grant_type", "client_credentials"), ("client_id", id), ("client_secret", secret)];
        let request = client.request(Method::POST, format!("{api}/api/v2/oauth/token")).form(&grant);
        let token = fetch_field(&client, request, "access_token").await?;
        let create = json!({
            "reusable": false,
            "ephemeral": self.ephemeral,
            "preauthorized": self.preauthorized,
            "tags": config.tags,
        });
        let body = json!({
            "capabilities": { "devices": { "create": create } },
            "expirySeconds": OAUTH_KEY_LIFETIME.as_secs(),
        });
        let request = client
            .request(Method::POST, format!("{api}/api/v2/tailnet/-/keys"))
            .bearer_auth(&token)
            .json(&body);
        fetch_field(&client, request, "key").await.map_err(|fault| fault.without(&token))
    }
}

/// Go's `strconv.ParseBool`.
fn boolean(text: &str) -> Option<bool> {
    match &*text.to_ascii_lowercase() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// One string of the JSON reply.
async fn fetch_field(client: &HttpClient, request: RequestBuilder, field: &str) -> Result<String, Fault> {
    let (head, body) = client.fetch(request).await.map_err(unreachable)?.into_parts();
    if head.status.is_success() {
        let answer: Value = serde_json::from_slice(&body).unwrap_or_default();
        let value = answer.get(field).and_then(Value::as_str).filter(|value| !value.is_empty());
        return value.map(String::from).ok_or_else(|| unreachable(format_args!("the answer has no {field}")));
    }
    let why = status_text(head.status, &body);
    if matches!(head.status, StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
        let fix =
            "Check the secret, and that its client has the auth_keys scope and the tags in advertise-tags.";
        return Err(Fault::rejected(format_args!("the OAuth client secret got no auth key: {why}"), fix));
    }
    Err(unreachable(why).retry_after(control::of(head.status, &head.headers)))
}

fn unreachable(cause: impl Display) -> Fault {
    let fix = "Check that this host can reach the API, or the secret's baseURL. relayd keeps trying.";
    Fault::new(Kind::Unreachable, format_args!("cannot exchange the OAuth client secret: {cause}"), fix)
}
