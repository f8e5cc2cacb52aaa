//! The pages that an operator chooses: the home page, bootstrap DNS and derper's metrics.

mod access;
mod bootstrap;
mod rollout;
mod varz;

use std::path::PathBuf;
use std::time::SystemTime;

use hyper::Uri;
use hyper::header::HeaderValue;
use relayd_common::Counter;

use self::access::Access;
use self::bootstrap::Bootstrap;
pub(crate) use self::bootstrap::keep_fresh;
pub(crate) use self::varz::render as render_varz;
use crate::error::invalid;
use crate::{Builder, Error};

/// What the DERP listener serves at `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Home {
    /// A short page that says what this server is.
    #[default]
    Page,
    /// An empty page.
    Blank,
    /// A redirect to this `http://` or `https://` URL.
    Redirect(String),
}

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub home: Home,
    pub retired: bool,
    published: Vec<String>,
    unpublished: Vec<String>,
    varz: bool,
    varz_ranges: Vec<String>,
    varz_key_file: Option<PathBuf>,
}

impl Options {
    /// The names of the builder methods in which the two differ.
    pub fn changes_from(&self, other: &Self) -> impl Iterator<Item = &'static str> {
        [
            ("home", self.home != other.home),
            ("retired", self.retired != other.retired),
            ("bootstrap_dns", self.published != other.published),
            ("unpublished_bootstrap_dns", self.unpublished != other.unpublished),
            ("varz", self.varz != other.varz),
            ("varz_allow", self.varz_ranges != other.varz_ranges),
            ("varz_key_file", self.varz_key_file != other.varz_key_file),
        ]
        .into_iter()
        .filter_map(|(name, changed)| changed.then_some(name))
    }
}

impl Builder {
    /// Chooses what the DERP listener serves at `/`.
    pub fn home(mut self, home: Home) -> Self {
        self.0.site.home = home;
        self
    }

    /// Answers `/derp` with 404 and keeps the other pages, for a server that stays up for bootstrap DNS.
    pub fn retired(mut self, retired: bool) -> Self {
        self.0.site.retired = retired;
        self
    }

    /// Adds a name whose addresses `/bootstrap-dns` lists, for clients whose own DNS is broken.
    pub fn bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.site.published.push(name.into());
        self
    }

    /// Adds a name that `/bootstrap-dns` gives only to those who ask for it. In `NAME/RECORD`, the second
    /// part is a TXT record that holds the percentage of clients who get an answer.
    pub fn unpublished_bootstrap_dns(mut self, name: impl Into<String>) -> Self {
        self.0.site.unpublished.push(name.into());
        self
    }

    /// Serves metrics under derper's names at `/debug/varz`, to loopback and Tailscale addresses.
    pub fn varz(mut self, serve: bool) -> Self {
        self.0.site.varz = serve;
        self
    }

    /// Also lets this address, or a range such as `10.0.0.0/8`, read `/debug/varz`.
    pub fn varz_allow(mut self, range: impl Into<String>) -> Self {
        self.0.site.varz_ranges.push(range.into());
        self
    }

    /// Also lets anyone read `/debug/varz?debugkey=KEY` whose key is the text of this file at the time.
    pub fn varz_key_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.0.site.varz_key_file = Some(path.into());
        self
    }
}

pub(crate) struct Site {
    /// Where the home page redirects to.
    pub location: Option<HeaderValue>,
    pub bootstrap: Bootstrap,
    /// None if `/debug/varz` is off.
    pub varz: Option<Access>,
    /// Requests to speak DERP, whether or not a login followed.
    pub upgrades: Counter,
    /// Of those, the ones over WebSocket.
    pub websocket_upgrades: Counter,
    started: SystemTime,
}

impl Site {
    pub fn new(options: &Options) -> Result<Self, Error> {
        if !options.varz && (options.varz_key_file.is_some() || !options.varz_ranges.is_empty()) {
            return Err(invalid("varz-allow and varz-key-file need varz; switch it on, or leave them out"));
        }
        let location = match &options.home {
            Home::Redirect(url) => Some(location(url)?),
            Home::Page | Home::Blank => None,
        };
        Ok(Self {
            location,
            bootstrap: Bootstrap::new(&options.published, &options.unpublished)?,
            varz: options.varz.then(|| Access::new(options)).transpose()?,
            upgrades: Counter::default(),
            websocket_upgrades: Counter::default(),
            started: SystemTime::now(),
        })
    }
}

fn location(url: &str) -> Result<HeaderValue, Error> {
    let is_web = url.starts_with("http://") || url.starts_with("https://");
    HeaderValue::from_str(url).ok().filter(|_| is_web).ok_or_else(|| {
        invalid(format!("the home page cannot redirect to {url:?}; give an http:// or https:// URL"))
    })
}

/// The first value of a query parameter, decoded.
fn parameter(uri: &Uri, name: &str) -> Option<String> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned()).filter(|value| !value.is_empty())
}
