//! Go's rules for the proxy variables, from `httpproxy.Config.ProxyFunc`. reqwest's own differ: they read
//! `ALL_PROXY`, send loopback to the proxy, and know no ports in `NO_PROXY`.

use reqwest::Url;

use crate::proxy_variables::{in_either_case, is_exempt};

/// It has no `Debug`, because a proxy's URL may hold a password.
#[derive(Clone, Default)]
pub struct Proxies {
    http: Option<Url>,
    https: Option<Url>,
    no_proxy: String,
}

impl Proxies {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| in_either_case(name, &lookup);
        let proxy = |name: &str| {
            let url = parse_proxy(&read(name)?);
            if url.is_none() {
                tracing::warn!("{name} has no effect: write http://[USER:PASSWORD@]HOST[:PORT], or https://");
            }
            url
        };
        Self {
            http: proxy("HTTP_PROXY"),
            https: proxy("HTTPS_PROXY"),
            no_proxy: read("NO_PROXY").unwrap_or_default().to_lowercase(),
        }
    }

    pub(super) fn for_url(&self, url: &Url) -> Option<Url> {
        let proxy = if url.scheme() == "https" { &self.https } else { &self.http };
        let (host, port) = host_and_port(url)?;
        proxy.clone().filter(|_| !is_exempt(&self.no_proxy, host, port))
    }
}

/// An IPv6 address comes without its brackets.
pub(super) fn host_and_port(url: &Url) -> Option<(&str, u16)> {
    Some((url.host_str()?.trim_matches(['[', ']']), url.port_or_known_default()?))
}

fn parse_proxy(text: &str) -> Option<Url> {
    let url = if text.contains("://") { Url::parse(text) } else { Url::parse(&format!("http://{text}")) };
    url.ok().filter(|url| matches!(url.scheme(), "http" | "https"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxy_for(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let lookup = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Proxies::from_variables(lookup).for_url(&url.parse().unwrap()).map(String::from)
    }

    #[test]
    fn each_scheme_has_its_variable_and_upper_case_wins() {
        let both =
            [("HTTP_PROXY", "a:1"), ("http_proxy", "b"), ("HTTPS_PROXY", ""), ("https_proxy", "https://c")];
        assert_eq!(proxy_for(&both, "http://x.test").unwrap(), "http://a:1/");
        assert_eq!(proxy_for(&both, "https://x.test").unwrap(), "https://c/");
        for unused in [("HTTP_PROXY", "a"), ("ALL_PROXY", "a"), ("HTTPS_PROXY", "socks5://a")] {
            assert_eq!(proxy_for(&[unused], "https://x.test"), None, "{unused:?}");
        }
    }

    #[test]
    fn loopback_and_what_no_proxy_lists_go_direct() {
        for (list, host, is_direct) in [
            ("", "localhost:1", true),
            ("", "127.9.9.9", true),
            ("", "[::1]", true),
            (",", "x.test", false),
            ("*", "192.0.2.1", true),
            ("a, X.test", "x.test", true),
            ("x.test", "a.x.test", true),
            ("x.test", "ax.test", false),
            (".x.test", "x.test", false),
            ("*.x.test", "a.x.test", true),
            ("x.test:80", "x.test", true),
            ("x.test:81", "x.test", false),
            ("192.0.2.0/24", "192.0.2.1", true),
            ("192.0.2.1:80", "192.0.2.1", true),
            ("2.1", "192.0.2.1", false),
            ("2001:db8::1", "[2001:db8::1]", true),
            ("[2001:db8::1]:81", "[2001:db8::1]:81", true),
        ] {
            let proxy = proxy_for(&[("HTTP_PROXY", "p"), ("no_proxy", list)], &format!("http://{host}"));
            assert_eq!(proxy.is_none(), is_direct, "{list} {host}");
        }
    }
}
