//! The HTTP client for requests outside Noise.

use relayd_common::limits::tailnet::{REPLY_BYTES, REQUEST};
use relayd_dial::Trust;
use relayd_dial::http_client::{HttpClient, Options, Route};

use crate::config::Config;

/// Trusts the system's roots and `control-ca`, and takes no proxy or redirect.
pub fn client(config: &Config, is_https: bool) -> Result<HttpClient, String> {
    let trust = Trust::Roots { ca_file: config.ca_file.clone() };
    // Plain HTTP must work on a host that has no roots.
    let tls = is_https.then(|| trust.client_config()).transpose().map_err(|error| error.to_string())?;
    let options =
        Options { route: Route::Direct, tls, timeout: REQUEST, reply_bytes: REPLY_BYTES, pool: None };
    HttpClient::new(options).map_err(|error| error.to_string())
}
