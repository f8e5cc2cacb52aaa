//! The sources of admission that are in force.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::sync::Arc;

use relayd_common::limits::admission::SOURCES;
use relayd_common::tenant;

use super::keys_file::KeysFile;
use super::tailscaled::Tailscaled;
use super::verifier::{Service, Verifier};
use super::verify_url::VerifyUrl;
use super::{Hook, Kind};
use crate::builder::Settings;
use crate::context::Context;
use crate::tailnet::Tailnets;
use crate::{Error, ErrorKind};

#[derive(Clone)]
pub(super) enum Method {
    /// All of them, which count as one source.
    Tailnets,
    KeysFile(Arc<KeysFile>),
    Verifier(Arc<Verifier>),
    Hook(Hook),
}

#[derive(Clone)]
pub(super) struct Source {
    /// The same after a reload, as long as the path or the URL is.
    pub id: u64,
    pub kind: Kind,
    pub tenant: Option<Arc<str>>,
    pub method: Method,
}

impl Source {
    fn new(kind: Kind, place: impl Hash, tenant: Option<&str>, method: Method) -> Self {
        let mut hasher = DefaultHasher::new();
        (kind as u8, place).hash(&mut hasher);
        Self { id: hasher.finish(), kind, tenant: tenant.map(Arc::from), method }
    }

    fn verifier(kind: Kind, place: impl Hash, tenant: Option<&str>, service: Service) -> Self {
        Self::new(kind, place, tenant, Method::Verifier(Arc::new(Verifier::new(service))))
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.method {
            Method::Tailnets => f.write_str("a tailnet's policy"),
            Method::KeysFile(file) => file.fmt(f),
            Method::Verifier(verifier) => verifier.service.fmt(f),
            Method::Hook(_) => f.write_str("the admission hook"),
        }
    }
}

pub(crate) struct Sources {
    /// Without the tailnets, which no reload changes.
    list: Vec<Source>,
    pub(super) admit_anyone: bool,
    pub(super) fail_open: bool,
    pub(super) require_all: bool,
}

impl Sources {
    /// Reads the files and checks the URLs. Needs no network.
    pub fn load(settings: &Settings) -> Result<Self, Error> {
        let (checks, invalid) = (&settings.checks, |message| Error::new(ErrorKind::Invalid, message));
        if checks.keys_files.len() + checks.verify_urls.len() + checks.tailscaled_sockets.len() > SOURCES {
            return Err(invalid(format!("too many sources of admission: configure at most {SOURCES}")));
        }
        let mut list = Vec::new();
        for (tenant, path) in checks.keys_files.iter().map(|path| split_path(path)) {
            let file = KeysFile::read(path).map_err(invalid)?;
            list.push(Source::new(Kind::KeysFile, path, tenant, Method::KeysFile(Arc::new(file))));
        }
        for (tenant, path) in checks.tailscaled_sockets.iter().map(|path| split_path(path)) {
            let service = Service::Tailscaled(Tailscaled::new(path).map_err(invalid)?);
            list.push(Source::verifier(Kind::Tailscaled, path, tenant, service));
        }
        for (index, (tenant, url)) in checks.verify_urls.iter().map(|url| tenant::split(url)).enumerate() {
            // Its number stands for the URL, which may hold a password.
            let wrong = |problem| invalid(format!("verify-url number {}: {problem}", index + 1));
            let service = Service::Url(VerifyUrl::new(url).map_err(wrong)?);
            list.push(Source::verifier(Kind::VerifyUrl, url, tenant, service));
        }
        list.extend(settings.hook.clone().map(|hook| Source::new(Kind::Hook, (), None, Method::Hook(hook))));
        Ok(Self {
            list,
            admit_anyone: settings.admit_anyone,
            fail_open: checks.fail_open && !checks.verify_urls.is_empty(),
            require_all: checks.require_all,
        })
    }

    /// Keeps what each verifier has said, so that a reload during an outage locks nobody out.
    pub(super) fn inherit(&mut self, before: &Self) {
        for source in &mut self.list {
            let same = before.list.iter().find(|old| old.id == source.id).map(|old| &old.method);
            if let (Method::Verifier(new), Some(Method::Verifier(old))) = (&mut source.method, same)
                && let Some(new) = Arc::get_mut(new)
            {
                new.inherit(old);
            }
        }
    }

    /// In the order in which they may name the tenant.
    pub(super) fn all(&self, context: &Context) -> impl Iterator<Item = Source> {
        let tailnets = || Source::new(Kind::Tailnet, (), None, Method::Tailnets);
        (!context.tailnets.is_empty()).then(tailnets).into_iter().chain(self.list.iter().cloned())
    }

    pub(super) fn is_open(&self, tailnets: &Tailnets) -> bool {
        self.admit_anyone || (self.list.is_empty() && tailnets.is_empty())
    }

    /// The verifiers whose last reply was no answer.
    pub(super) fn down(&self) -> impl Iterator<Item = &Source> {
        self.list
            .iter()
            .filter(|source| matches!(&source.method, Method::Verifier(verifier) if verifier.is_down()))
    }

    pub(super) fn is_verifier(&self, id: u64) -> bool {
        self.list.iter().any(|source| source.id == id && matches!(source.method, Method::Verifier(_)))
    }
}

fn split_path(given: &Path) -> (Option<&str>, &Path) {
    given.to_str().map(tenant::split).map_or((None, given), |(tenant, path)| (tenant, Path::new(path)))
}
