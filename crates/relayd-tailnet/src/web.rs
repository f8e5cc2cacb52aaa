//! Requests that go outside Noise.

use std::error::Error;

use relayd_common::limits::tailnet::REQUEST;
use relayd_dial::Trust;
use reqwest::{Client, Url, redirect};

use crate::Config;

/// A client for `url` that trusts what the control connection trusts, and like it takes no proxy or redirect.
pub fn client(config: &Config, url: &Url) -> Result<Client, String> {
    // Plain HTTP must work on a host that has no roots.
    let trust = match url.scheme() {
        "http" => Trust::Anything,
        _ => Trust::Roots { ca_file: config.ca_file.clone() },
    };
    Client::builder()
        .tls_backend_preconfigured(trust.client_config().map_err(|error| error.to_string())?)
        .user_agent(concat!("relayd/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .no_proxy()
        .timeout(REQUEST)
        .build()
        .map_err(|error| causes(&error))
}

pub fn causes(error: &(dyn Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |&error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
