use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::OptionFuture;
use http_body_util::{BodyExt, Full, LengthLimitError, Limited};
use hyper::body::Incoming;
use hyper::header::{
    ACCEPT, ALLOW, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HeaderName, HeaderValue,
    WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::{HeaderMap, Request, StatusCode};
use relayd_common::Charge;
use relayd_common::limits::admin::{BODY_BYTES, REQUEST_TIME};
use relayd_common::limits::operator::GUEST_LIFETIME;
use relayd_dial::ServerUrl;
use relayd_wire::members::{Invitation, Invite, Invited, Revoke};
use relayd_wire::status::{Drain, Guests, Kick, Kicked, Status, UsageReport};
use relayd_wire::usage_csv::to_csv;
use serde::Serialize;
use tokio::time::timeout;

use super::{guard, page};
use crate::api::invalid;
use crate::control::{drain, kick};
use crate::report::metrics;
use crate::report::problems::Monitor;
use crate::report::reporter::{AdminRefusal as Refusal, Detail, Reporter};
use crate::report::status::Observer;
use crate::report::status::Search;
use crate::{Error, ErrorKind};

/// An answer beyond this draws on the budget until it has been read, and gets 503 if that is spent.
const SMALL_ANSWER_BYTES: usize = 32 << 10;
/// How long a shard may take to answer `/healthz`.
const HEALTH_WAIT: Duration = Duration::from_secs(3);

pub(super) struct Admin {
    pub token: Arc<guard::Token>,
    pub reporter: Arc<Reporter>,
    pub monitor: Arc<Monitor>,
    pub observer: Observer,
    /// Held while a list of all clients is made, which takes memory for each of them.
    pub listing: tokio::sync::Mutex<()>,
}

type Response = hyper::Response<Cow<'static, str>>;

const HEALTH: &str = "/healthz";
const READY: &str = "/readyz";
const DRAIN: &str = "/v1/drain";
const FLEET: &str = "/v1/fleet";
const METRICS: &str = "/metrics";
const SESSIONS: &str = "/v1/sessions";
const STATUS: &str = "/v1/status";
const USAGE: &str = "/v1/usage";
const KICK: &str = "/v1/kick";
const INVITATIONS: &str = "/v1/invitations";
const REVOKE: &str = "/v1/invitations/revoke";
const GUESTS: &str = "/v1/guests";
const ENDPOINTS: &str = "/v1/peer-relay/endpoints";

pub(super) async fn answer(admin: &Admin, request: Request<Incoming>, is_local: bool) -> Response {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    if let (Some((content_type, text)), "GET" | "HEAD") = (page::file(path), head.method.as_str()) {
        return with(
            respond(StatusCode::OK, content_type, text),
            CONTENT_SECURITY_POLICY,
            page::SECURITY_POLICY,
        );
    }
    if ![HEALTH, READY].contains(&path)
        && let Some(refusal) = authorize(admin, &head.headers, is_local && path == METRICS)
    {
        return refusal;
    }
    let fleet = admin.reporter.control.fleet.as_ref();
    let parameter = |wanted: &str| {
        let mut query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        query.find(|(name, _)| name == wanted).map(|(_, value)| value.into_owned())
    };
    let only =
        |methods| with(error(StatusCode::METHOD_NOT_ALLOWED, &format!("use {methods}")), ALLOW, methods);
    match (head.method.as_str(), path) {
        ("GET" | "HEAD", HEALTH) => health(admin).await,
        ("GET" | "HEAD", READY) => match admin.reporter.unready() {
            Some(why) => {
                respond(StatusCode::SERVICE_UNAVAILABLE, "text/plain; charset=utf-8", format!("{why}\n"))
            }
            None => health(admin).await,
        },
        ("GET" | "HEAD", METRICS) => {
            let accept = head.headers.get(ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default();
            match metrics::render(&admin.reporter.snapshot(Detail::Process), accept) {
                Ok((content_type, text)) => respond(StatusCode::OK, content_type, text),
                Err(_) => error(StatusCode::INTERNAL_SERVER_ERROR, "the metrics could not be encoded"),
            }
        }
        ("GET" | "HEAD", DRAIN) => respond_json(StatusCode::OK, &drain::progress(&admin.reporter.derp)),
        ("POST", DRAIN) => with_body(admin, body, set_drain).await,
        ("GET" | "HEAD", FLEET) => match fleet {
            Some(fleet) => respond_result(fleet.describe(parameter("machine").as_deref()).await),
            None => error(StatusCode::BAD_REQUEST, "this relay shares no database; set database"),
        },
        ("GET" | "HEAD", SESSIONS) => {
            let _alone = admin.listing.lock().await;
            respond_json(StatusCode::OK, &admin.reporter.snapshot(Detail::Sessions).sessions)
        }
        ("POST", ENDPOINTS) => with_body(admin, body, allocate).await,
        ("POST", KICK) => with_body(admin, body, kick).await,
        ("GET" | "HEAD", USAGE) => {
            let _alone = admin.listing.lock().await;
            let month = parameter("month");
            let report = match fleet.filter(|_| parameter("local").is_none()) {
                Some(fleet) => fleet.usage(month.as_deref()).await,
                None => {
                    off_thread(admin, move |reporter| reporter.derp.metering.usage(month.as_deref())).await
                }
            };
            match (report, parameter("search"), parameter("format").as_deref()) {
                (Ok(report), _, Some("csv")) => {
                    respond(StatusCode::OK, "text/csv; charset=utf-8", to_csv(&report).unwrap_or_default())
                }
                (Ok(report), Some(search), _) => respond_json(
                    StatusCode::OK,
                    &UsageReport { machines: Search::new(&search).first(report.machines), ..report },
                ),
                (report, ..) => respond_result(report),
            }
        }
        ("GET" | "HEAD", STATUS) => {
            let _alone = admin.listing.lock().await;
            let search = parameter("search").unwrap_or_default();
            let (fleet, machines) =
                OptionFuture::from(fleet.map(|fleet| fleet.overview(search.trim()))).await.flatten().unzip();
            let machines = match machines {
                Some(machines) => machines,
                None => off_thread(admin, |reporter| Ok(reporter.derp.metering.heaviest()))
                    .await
                    .unwrap_or_default(),
            };
            let status =
                admin.observer.status(&admin.reporter, &admin.monitor, machines, &Search::new(&search)).await;
            respond_json(StatusCode::OK, &Status { fleet, ..status })
        }
        ("GET" | "HEAD", INVITATIONS) => respond_result(admin.reporter.control.admission.invited()),
        ("POST", INVITATIONS) => with_body(admin, body, invite).await,
        ("POST", REVOKE) => with_body(admin, body, revoke).await,
        ("POST", GUESTS) => add_guests(admin),
        (_, "/" | HEALTH | READY | FLEET | METRICS | SESSIONS | STATUS | USAGE) => only("GET, HEAD"),
        (_, ENDPOINTS | GUESTS | KICK | REVOKE) => only("POST"),
        (_, INVITATIONS | DRAIN) => only("GET, HEAD, POST"),
        _ => error(
            StatusCode::NOT_FOUND,
            &format!(
                "the routes are /, {HEALTH}, {READY}, {METRICS}, {STATUS}, {SESSIONS}, {USAGE}, {KICK}, {DRAIN}, {FLEET}, {INVITATIONS}, {GUESTS} and {ENDPOINTS}"
            ),
        ),
    }
}

/// An answer that pays for itself until it has been read.
struct Charged {
    text: String,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        self.text.as_bytes()
    }
}

/// Replaces a large answer by a refusal if those that nobody reads have spent the share. One alone always fits.
pub(super) fn charged(admin: &Admin, response: Response) -> hyper::Response<Full<Bytes>> {
    let (head, body) = response.into_parts();
    let mut text = body.into_owned();
    text.shrink_to_fit();
    let share = &admin.reporter.derp.shares.admin;
    let cost = text.len().saturating_sub(SMALL_ANSWER_BYTES);
    let charge = if cost == 0 || share.used() == 0 { Some(share.force(cost)) } else { share.take(cost) };
    let Some(_charge) = charge else {
        let why = "other large answers have not been read yet, and hold the memory for this one; try again";
        return charged(admin, refuse(admin, Refusal::MemoryBudget, StatusCode::SERVICE_UNAVAILABLE, why));
    };
    hyper::Response::from_parts(head, Full::new(Bytes::from_owner(Charged { text, _charge })))
}

fn authorize(admin: &Admin, headers: &HeaderMap, is_open: bool) -> Option<Response> {
    if admin.token.get().is_some_and(|token| guard::has_token(headers, &token)) {
        None
    } else if is_open {
        Some(refuse(admin, Refusal::Browser, StatusCode::FORBIDDEN, guard::refuse_web_pages(headers).err()?))
    } else {
        let why = "send the admin token in the header Authorization: Bearer <token>; unless one is set, it is in \
                   admin.token in the state directory";
        Some(with(refuse(admin, Refusal::Token, StatusCode::UNAUTHORIZED, why), WWW_AUTHENTICATE, "Bearer"))
    }
}

async fn health(admin: &Admin) -> Response {
    let (status, text) = match timeout(HEALTH_WAIT, admin.reporter.derp.ping()).await {
        _ if admin.reporter.derp.core.stopping.is_cancelled() => {
            (StatusCode::SERVICE_UNAVAILABLE, "draining\n")
        }
        Ok(()) => (StatusCode::OK, "ok\n"),
        Err(_) => (StatusCode::SERVICE_UNAVAILABLE, "a shard does not answer\n"),
    };
    respond(status, "text/plain; charset=utf-8", text)
}

fn add_guests(admin: &Admin) -> Response {
    let Some(keys) = admin.reporter.control.admission.add_guests() else {
        let why = format!("there are too many guests; try again in {GUEST_LIFETIME:?}");
        return error(StatusCode::SERVICE_UNAVAILABLE, &why);
    };
    let private_keys = keys.map(|key| key.expose_text());
    respond_json(StatusCode::OK, &Guests { private_keys, lifetime_seconds: GUEST_LIFETIME.as_secs() })
}

/// For work on the ledger, which may wait for the disk.
async fn off_thread<T: Send + 'static>(
    admin: &Admin,
    act: impl FnOnce(&Reporter) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let reporter = admin.reporter.clone();
    let read = tokio::task::spawn_blocking(move || {
        reporter.udp.kernel.count();
        act(&reporter)
    });
    read.await.map_err(|_| Error::new(ErrorKind::Unavailable, "the relay is stopping"))?
}

async fn with_body(
    admin: &Admin,
    body: Incoming,
    answer: impl AsyncFnOnce(&Admin, Bytes) -> Response,
) -> Response {
    let body = match timeout(REQUEST_TIME, Limited::new(body, BODY_BYTES).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(cause)) if cause.is::<LengthLimitError>() => {
            let why = format!("the body is larger than {BODY_BYTES} bytes");
            return refuse(admin, Refusal::Malformed, StatusCode::PAYLOAD_TOO_LARGE, &why);
        }
        Ok(Err(_)) => {
            return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, "the body was cut short");
        }
        Err(_) => {
            return refuse(admin, Refusal::Timeout, StatusCode::REQUEST_TIMEOUT, "the body came too slowly");
        }
    };
    answer(admin, body).await
}

async fn allocate(admin: &Admin, body: Bytes) -> Response {
    let pair = match guard::requested_pair(&body) {
        Ok(pair) => pair,
        Err(why) => return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, &why),
    };
    respond_result(admin.reporter.udp.peer_relay.allocate(pair, None))
}

async fn kick(admin: &Admin, body: Bytes) -> Response {
    let Ok(Kick { who, seconds }) = serde_json::from_slice(&body) else {
        let why = r#"send {"who":"NAME","seconds":600}"#;
        return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, why);
    };
    let time = Duration::from_secs(seconds);
    // First, because the other relays forget a connection as soon as the kick has closed it.
    let elsewhere = match (&admin.reporter.control.fleet, who.parse()) {
        (Some(fleet), Ok(selector)) if seconds > 0 => fleet.names_of(selector).await,
        _ => Some(Vec::new()),
    };
    let kicked =
        off_thread(admin, move |reporter| kick::kick(&reporter.derp, &reporter.udp, &who, time)).await;
    respond_result(kicked.map(|here| Kicked {
        fleet_unknown: elsewhere.is_none(),
        machines: Vec::from_iter(BTreeSet::from_iter(here.into_iter().chain(elsewhere.unwrap_or_default()))),
    }))
}

async fn set_drain(admin: &Admin, body: Bytes) -> Response {
    let Ok(Drain { seconds }) = serde_json::from_slice(&body) else {
        let why = r#"send {"seconds":10}, or {"seconds":null} to serve again"#;
        return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, why);
    };
    let derp = &admin.reporter.derp;
    respond_result(drain::set(derp, seconds.map(Duration::from_secs)).map(|()| drain::progress(derp)))
}

async fn invite(admin: &Admin, body: Bytes) -> Response {
    let Ok(invite) = serde_json::from_slice::<Invite>(&body) else {
        let why = r#"send {"name":"NAME","seconds":3600}"#;
        return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, why);
    };
    let invited = off_thread(admin, move |reporter| {
        let snapshot = reporter.snapshot(Detail::Process);
        let pin = snapshot.pin.map(|pin| format!("#{pin}")).unwrap_or_default();
        let relay = invite.url.clone().or(snapshot.derp_url.map(|url| url + &pin));
        let relay = relay
            .ok_or_else(|| invalid("a tunnel needs DERP, which is off; take listen out of the config"))?;
        relay
            .split('#')
            .next()
            .unwrap_or_default()
            .parse::<ServerUrl>()
            .map_err(|error| invalid(error.to_string()))?;
        let (secret, address) = reporter.control.admission.invite(&invite)?;
        let invitation = Invitation { relay, server: reporter.facts.server_key, secret };
        Ok(Invited { invitation: invitation.expose_text(), address })
    });
    respond_result(invited.await)
}

async fn revoke(admin: &Admin, body: Bytes) -> Response {
    let Ok(revoke) = serde_json::from_slice::<Revoke>(&body) else {
        return refuse(admin, Refusal::Malformed, StatusCode::BAD_REQUEST, r#"send {"name":"NAME"}"#);
    };
    let revoked = off_thread(admin, move |reporter| {
        reporter.control.admission.revoke_member(&revoke.name).map(|()| revoke)
    });
    respond_result(revoked.await)
}

fn respond_result<T: Serialize>(result: Result<T, Error>) -> Response {
    match result {
        Ok(value) => respond_json(StatusCode::OK, &value),
        Err(cause) if cause.kind() == ErrorKind::Invalid => {
            error(StatusCode::BAD_REQUEST, &cause.to_string())
        }
        Err(cause) => error(StatusCode::SERVICE_UNAVAILABLE, &cause.to_string()),
    }
}

fn refuse(admin: &Admin, reason: Refusal, status: StatusCode, why: &str) -> Response {
    admin.reporter.admin_refusals.add(reason, 1);
    error(status, why)
}

fn error(status: StatusCode, why: &str) -> Response {
    respond_json(status, &serde_json::json!({ "error": why }))
}

fn respond_json(status: StatusCode, value: &impl Serialize) -> Response {
    match serde_json::to_string(value) {
        Ok(text) => respond(status, "application/json", text + "\n"),
        Err(cause) => respond(StatusCode::INTERNAL_SERVER_ERROR, "text/plain", cause.to_string()),
    }
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Cow<'static, str>>) -> Response {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    [(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")]
        .into_iter()
        .fold(response, |response, (name, value)| with(response, name, value))
}

fn with(mut response: Response, name: HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
