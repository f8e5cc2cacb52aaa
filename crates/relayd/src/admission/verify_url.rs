//! derper's admission protocol, which Headscale serves at `/verify`.

use std::fmt;

use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST, USER_AGENT};
use hyper::http::uri::PathAndQuery;
use hyper::{Request, Uri};
use parking_lot::Mutex;
use relayd_common::limits::admission::IDLE_CONNECTION;
use relayd_dial::{Dialer, ServerUrl, Trust, basic_authorization, connect_tcp};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::http::{Connection, json_object, transport};
use super::ledger::{Fault, Question};

pub(super) struct VerifyUrl {
    /// The only part that may be logged: a path or a query can hold a token.
    server: ServerUrl,
    target: String,
    authorization: Option<String>,
    dialer: Dialer,
    /// The one used last is at the end.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl VerifyUrl {
    /// An error holds no part of the URL.
    pub fn new(url: &str) -> Result<Self, String> {
        let (scheme, rest) =
            url.trim().split_once("://").ok_or("write https://HOST/PATH or http://HOST/PATH")?;
        let (authority, target) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        // Such a password would have its start taken for the host, which is logged.
        if target.contains('@') {
            return Err("write /, ? and # in a password as %2F, %3F and %23, and @ in a path as %40".into());
        }
        let (user, host) =
            authority.rsplit_once('@').map_or((None, authority), |(user, host)| (Some(user), host));
        let server: ServerUrl = format!("{scheme}://{host}").parse().map_err(|error| format!("{error}"))?;
        let whole: Uri = format!("http://host{target}").parse().map_err(|_| "percent-encode its path")?;
        let target = whole.path_and_query().map_or("", PathAndQuery::as_str);
        let dialer = Dialer::new(server.clone(), &Trust::Roots { ca_file: None });
        Ok(Self {
            server,
            target: if target.starts_with('/') { target.into() } else { format!("/{target}") },
            authorization: user.map(basic_authorization).transpose()?,
            dialer: dialer.map_err(|error| error.to_string())?,
            idle: Mutex::default(),
        })
    }

    pub async fn allows(&self, question: Question) -> Result<bool, Fault> {
        if let Some(connection) = self.take_idle() {
            match self.post(connection, question).await {
                // The server may have closed it meanwhile, which is no outage.
                Err(Fault::Transport(_)) => {}
                reply => return reply,
            }
        }
        let tcp = connect_tcp(&self.server.host, self.server.port).await.map_err(transport)?;
        let stream = self.dialer.secure(tcp).await.map_err(transport)?;
        self.post(Connection::over(stream).await?, question).await
    }

    fn take_idle(&self) -> Option<Connection> {
        let mut idle = self.idle.lock();
        idle.retain(|(_, since)| since.elapsed() < IDLE_CONNECTION);
        idle.pop().map(|(connection, _)| connection)
    }

    async fn post(&self, mut connection: Connection, question: Question) -> Result<bool, Fault> {
        let mut head = Request::post(&self.target)
            .header(HOST, self.server.authority())
            .header(USER_AGENT, concat!("relayd/", env!("CARGO_PKG_VERSION")))
            .header(CONTENT_TYPE, "application/json");
        if let Some(authorization) = &self.authorization {
            head = head.header(AUTHORIZATION, authorization);
        }
        let body = json!({ "NodePublic": question.key, "Source": question.ip });
        let reply = connection.exchange(head, body.to_string()).await?;
        self.idle.lock().push((connection, Instant::now()));
        // As Go reads it: the name in any case, and a missing field is a no.
        match json_object(&reply)?.iter().find(|(name, _)| name.eq_ignore_ascii_case("allow")) {
            Some((_, Value::Bool(allow))) => Ok(*allow),
            Some((_, Value::Null)) | None => Ok(false),
            Some(_) => Err(Fault::Reply("Allow in its reply is neither true nor false".into())),
        }
    }
}

impl fmt::Display for VerifyUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the verify URL at {}", self.server)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn takes_a_url_apart() {
        let url = VerifyUrl::new(" HTTP://Aladdin:open%20sesame@[::1]:8080/verify?token=a#part\n").unwrap();
        assert_eq!(url.to_string(), "the verify URL at http://[::1]:8080");
        assert_eq!(url.target, "/verify?token=a");
        // The example of RFC 7617.
        assert_eq!(url.authorization.unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
        assert_eq!(VerifyUrl::new("http://localhost").unwrap().target, "/");
        assert_eq!(VerifyUrl::new("http://localhost?a").unwrap().target, "/?a");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_password_is_shown(url in r"(http://|ftp://|)(me:|)sesame[1/?#@%: é]{0,3}@localhost[:/1 ]{0,3}") {
            let shown = VerifyUrl::new(&url).map_or_else(|error| error, |url| url.to_string());
            prop_assert!(!shown.contains("sesame"), "{}", shown);
        }
    }
}
