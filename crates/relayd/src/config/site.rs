use std::path::PathBuf;

use hyper::header::HeaderValue;
use ipnet::IpNet;
use relayd_common::limits::site::BOOTSTRAP_NAMES;
use rustls::pki_types::DnsName;

use super::derp::parse_range;
use super::settings::Settings;
use crate::api::invalid;
use crate::{Error, Home};

/// The pages that an operator chooses.
#[derive(Clone)]
pub(crate) struct SiteOptions {
    pub shows_home_page: bool,
    pub home_on_every_path: bool,
    /// Where the home page redirects to.
    pub location: Option<HeaderValue>,
    pub retired: bool,
    pub bootstrap: Vec<BootstrapName>,
    /// None if `/debug/varz` is off.
    pub varz: Option<VarzOptions>,
}

#[derive(Clone)]
pub(crate) struct BootstrapName {
    pub name: String,
    pub published: bool,
    /// The TXT record that holds the percentage of clients who get an unpublished name.
    pub record: Option<String>,
}

#[derive(Clone)]
pub(crate) struct VarzOptions {
    pub ranges: Vec<IpNet>,
    pub key_file: Option<PathBuf>,
}

impl SiteOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        if !settings.varz && (settings.varz_key_file.is_some() || !settings.varz_allow.is_empty()) {
            return Err(invalid("varz-allow and varz-key-file need varz; switch it on, or leave them out"));
        }
        if settings.bootstrap_dns.len() + settings.unpublished_bootstrap_dns.len() > BOOTSTRAP_NAMES {
            return Err(invalid(format!("bootstrap DNS takes at most {BOOTSTRAP_NAMES} names")));
        }
        let published = settings.bootstrap_dns.iter().map(|text| BootstrapName::parse(text, true));
        let unpublished =
            settings.unpublished_bootstrap_dns.iter().map(|text| BootstrapName::parse(text, false));
        Ok(Self {
            shows_home_page: settings.home == Home::Page,
            location: if let Home::Redirect(url) = &settings.home { Some(location(url)?) } else { None },
            home_on_every_path: settings.home_on_every_path,
            retired: settings.retired,
            bootstrap: published.chain(unpublished).collect::<Result<_, _>>()?,
            varz: settings.varz.then(|| VarzOptions::parse(settings)).transpose()?,
        })
    }
}

impl BootstrapName {
    pub fn parse(text: &str, published: bool) -> Result<Self, Error> {
        let (name, record) = text.trim().split_once('/').map_or((text.trim(), None), |(a, b)| (a, Some(b)));
        if [name].into_iter().chain(record).any(|name| DnsName::try_from(name).is_err()) {
            return Err(invalid(format!(
                "{text:?} cannot be a bootstrap DNS name; give one such as control.example.com, with no scheme or port"
            )));
        }
        let record = record.filter(|_| !published).map(str::to_owned);
        Ok(Self { name: name.to_owned(), published, record })
    }
}

impl VarzOptions {
    pub fn parse(settings: &Settings) -> Result<Self, Error> {
        let range = |text: &String| {
            parse_range(text.trim()).ok_or_else(|| {
                invalid(format!("{text:?} cannot be allowed to read /debug/varz; give an IP address or a range such as 10.0.0.0/8"))
            })
        };
        let ranges = settings.varz_allow.iter().map(range).collect::<Result<_, _>>()?;
        Ok(Self { ranges, key_file: settings.varz_key_file.clone() })
    }
}

fn location(url: &str) -> Result<HeaderValue, Error> {
    let is_web = url.starts_with("http://") || url.starts_with("https://");
    HeaderValue::from_str(url).ok().filter(|_| is_web).ok_or_else(|| {
        invalid(format!("the home page cannot redirect to {url:?}; give an http:// or https:// URL"))
    })
}
