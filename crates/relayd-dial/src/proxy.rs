//! Tunnels through an HTTP proxy, with CONNECT, as `derphttp.Client.dialNodeUsingProxy` does.

use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::net::TcpStream;

use crate::head::{Fault, exchange};
use crate::tcp::KnownAddress;
use crate::{Error, ServerUrl, Step};

/// `[http://][USER[:PASSWORD]@]HOST[:PORT]`. It has no `Debug`, because of the password.
#[derive(Clone)]
pub struct HttpProxy {
    pub(crate) address: ServerUrl,
    authorization: Option<String>,
}

impl FromStr for HttpProxy {
    type Err = Error;

    /// The error holds no part of the text.
    fn from_str(text: &str) -> Result<Self, Error> {
        let wrong = |cause| Step::Proxy.failed(cause, "Write http://[USER:PASSWORD@]HOST[:PORT].");
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        if !scheme.eq_ignore_ascii_case("http") {
            return Err(wrong("only an http:// proxy is supported"));
        }
        let (user, host) = rest.rsplit_once('@').map_or((None, rest), |(user, host)| (Some(user), host));
        let address = format!("http://{host}").parse().map_err(|_| wrong("its host or port is not valid"))?;
        Ok(Self { address, authorization: user.map(basic_authorization).transpose().map_err(wrong)? })
    }
}

impl HttpProxy {
    /// A stream to `server`, whose name the proxy resolves.
    pub(crate) async fn open(&self, server: &ServerUrl, known: &KnownAddress) -> Result<TcpStream, Error> {
        let failed = |cause: &str, fix| Step::Proxy.failed(format_args!("{}: {cause}", self.address), fix);
        let mut stream =
            known.connect(&self.address.host, self.address.port).await.map_err(|error| match error {
                Error::Failed { cause, .. } => {
                    failed(&cause, "Check the proxy's address, and that it is up.")
                }
                other => other,
            })?;
        let target = server.host_and_port();
        let credentials =
            self.authorization.as_ref().map(|value| format!("Proxy-Authorization: {value}\r\n"));
        let request =
            format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n{}\r\n", credentials.unwrap_or_default());
        let tunnel = async {
            let not_a_proxy = "Check that this port is an HTTP proxy.";
            match exchange(&mut stream, &request, |code| code / 100 == 2).await {
                Ok(early) if early.is_empty() => Ok(()),
                // The client speaks first in both TLS and the upgrade, so no bytes may follow.
                Ok(_) => Err(failed("it sent more than its reply", not_a_proxy)),
                Err(Fault::Broken(cause)) => Err(failed(&cause, not_a_proxy)),
                Err(Fault::ProxyWants(schemes))
                    if !schemes.is_empty() && !schemes.iter().any(|it| it.eq_ignore_ascii_case("basic")) =>
                {
                    let fix = "Only Basic is supported. Run a local proxy that speaks it, such as cntlm or px, and name that.";
                    Err(failed(&format!("it wants {}", schemes.join(" or ").escape_debug()), fix))
                }
                Err(Fault::ProxyWants(_)) => {
                    Err(failed("status 407", "Put the right USER:PASSWORD@ into the proxy's URL."))
                }
                Err(Fault::Status(code)) => Err(failed(
                    &format!("status {code} for {target}"),
                    "Check that the server is up, and that the proxy allows CONNECT to its port.",
                )),
            }
        };
        Step::Proxy.bounded(tunnel).await?;
        Ok(stream)
    }
}

/// The value of an authorization header, from the percent-encoded `user[:password]` of a URL.
pub fn basic_authorization(user: &str) -> Result<String, &'static str> {
    let mut parts = user.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let escape =
            part.split_at_checked(2).and_then(|(digits, rest)| Some((hex::decode(digits).ok()?, rest)));
        let (byte, rest) = escape.ok_or("write % in a password as %25")?;
        bytes.extend(byte.into_iter().chain(rest.bytes()));
    }
    bytes.extend((!user.contains(':')).then_some(b':'));
    Ok(format!("Basic {}", BASE64_STANDARD.encode(bytes)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_proxies_as_people_write_them() {
        for (text, address, has_password) in [
            ("proxy.example:3128", "http://proxy.example:3128", false),
            (" HTTP://me:a/b@c@[::1]:8080/\n", "http://[::1]:8080", true),
        ] {
            let proxy: HttpProxy = text.parse().unwrap();
            assert_eq!((&*proxy.address.to_string(), proxy.authorization.is_some()), (address, has_password));
        }
    }

    #[test]
    fn names_what_is_wrong_and_shows_no_password() {
        for (text, cause) in [
            ("socks5://me:sesame@a", "only an http://"),
            ("http://me:sesame@a:0", "host or port"),
            ("http://me:sesame", "host or port"),
            ("http://me:sesame%@a", "%25"),
            ("", "host or port"),
        ] {
            let message = text.parse::<HttpProxy>().err().unwrap().to_string();
            assert!(message.contains(cause) && !message.contains("sesame"), "{text}: {message}");
        }
    }
}
