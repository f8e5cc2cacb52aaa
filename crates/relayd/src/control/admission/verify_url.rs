//! derper's admission protocol, which Headscale serves at `/verify`.

use std::fmt;

use hyper::Uri;
use hyper::http::uri::PathAndQuery;
use relayd_dial::http_client::header::AUTHORIZATION;
use relayd_dial::http_client::{HttpClient, Method, Proxies, Route, trust_for};
use relayd_dial::{ServerUrl, basic_authorization};
use serde_json::{Value, json};

use super::http::{client, json_object};
use super::ledger::{Fault, Question};

pub(super) struct VerifyUrl {
    /// The only part that may be logged: a path or a query can hold a token.
    server: ServerUrl,
    target: String,
    authorization: Option<String>,
    client: Box<HttpClient>,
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
        let tls = trust_for(server.tls, None).map_err(|error| error.to_string())?;
        let route = Route::Web { proxies: Proxies::from_environment().into(), https_only: false };
        Ok(Self {
            server,
            target: if target.starts_with('/') { target.into() } else { format!("/{target}") },
            authorization: user.map(basic_authorization).transpose()?,
            client: client(route, tls).map_err(|error| error.to_string())?.into(),
        })
    }

    /// Follows `derpserver.Server.verifyClient`.
    pub async fn allows(&self, question: Question) -> Result<bool, Fault> {
        let body = json!({ "NodePublic": question.key, "Source": question.ip });
        let mut request =
            self.client.request(Method::POST, format!("{}{}", self.server, self.target)).json(&body);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        let reply = self.client.fetch(request).await?;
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
