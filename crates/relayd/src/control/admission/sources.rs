//! The sources of admission that are in force.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use relayd_common::reasons;

use super::keys_file::KeysFile;
use super::members::Members;
use super::verifier::{Service, Tailscaled, Verifier, VerifyUrl};
use crate::Error;
use crate::api::{Hook, invalid};
use crate::config::{AdmissionOptions, StateOptions, Tenanted};

#[derive(Clone)]
pub(super) enum Method {
    /// All of them, which count as one source.
    Tailnets,
    KeysFile(Arc<KeysFile>),
    Members(Arc<Members>),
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
            Method::Members(_) => f.write_str("an invitation"),
            Method::Verifier(verifier) => verifier.service.fmt(f),
            Method::Hook(_) => f.write_str("the admission hook"),
        }
    }
}

pub(crate) struct Sources {
    /// In the order in which they may name the tenant.
    pub(super) list: Vec<Source>,
    pub(super) admit_anyone: bool,
    pub(super) fail_open: bool,
    pub(super) require_all: bool,
}

impl Sources {
    /// Reads the files and checks the URLs. Needs no network.
    pub fn load(options: &AdmissionOptions, state: &StateOptions, has_tailnets: bool) -> Result<Self, Error> {
        let mut list =
            Vec::from_iter(has_tailnets.then(|| Source::new(Kind::Tailnet, (), None, Method::Tailnets)));
        for Tenanted { tenant, value: path } in &options.keys_files {
            let file = KeysFile::read(path).map_err(invalid)?;
            list.push(Source::new(Kind::KeysFile, path, tenant.as_deref(), Method::KeysFile(Arc::new(file))));
        }
        if options.invitations {
            list.push(Source::new(
                Kind::Invitation,
                (),
                None,
                Method::Members(Arc::new(Members::load(state)?)),
            ));
        }
        for Tenanted { tenant, value: path } in &options.tailscaled_sockets {
            let service = Service::Tailscaled(Tailscaled::new(path).map_err(invalid)?);
            list.push(Source::verifier(Kind::Tailscaled, path, tenant.as_deref(), service));
        }
        for (index, Tenanted { tenant, value: url }) in options.verify_urls.iter().enumerate() {
            // Its number stands for the URL, which may hold a password.
            let wrong = |problem| invalid(format!("verify-url number {}: {problem}", index + 1));
            let service = Service::Url(VerifyUrl::new(url).map_err(wrong)?);
            list.push(Source::verifier(Kind::VerifyUrl, url, tenant.as_deref(), service));
        }
        list.extend(options.hook.clone().map(|hook| Source::new(Kind::Hook, (), None, Method::Hook(hook))));
        Ok(Self {
            list,
            admit_anyone: options.admit_anyone,
            fail_open: options.fail_open,
            require_all: options.require_all,
        })
    }

    /// Keeps what each verifier has said, so that a reload during an outage locks nobody out.
    pub(super) fn inherit(&mut self, before: &Self) {
        for source in &mut self.list {
            let same = before.list.iter().find(|old| old.id == source.id).map(|old| &old.method);
            // A host may have joined since the file was read.
            if let Some(members @ Method::Members(_)) = same {
                source.method = members.clone();
            }
            if let (Method::Verifier(new), Some(Method::Verifier(old))) = (&mut source.method, same)
                && let Some(new) = Arc::get_mut(new)
            {
                new.inherit(old);
            }
        }
    }

    pub(super) fn members(&self) -> Option<Arc<Members>> {
        self.list.iter().find_map(|source| match &source.method {
            Method::Members(members) => Some(members.clone()),
            _ => None,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.admit_anyone || self.list.is_empty()
    }

    /// Whether anyone may come in, although nobody said so.
    pub fn is_open_unasked(&self) -> bool {
        self.list.is_empty() && !self.admit_anyone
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

reasons! {
    /// A kind of source.
    pub(super) enum Kind {
        Tailnet = "tailnet",
        KeysFile = "keys_file",
        Invitation = "invitation",
        VerifyUrl = "verify_url",
        Tailscaled = "tailscaled",
        Hook = "hook",
    }
}

reasons! {
    /// What came of asking one source about one key. In the last three the source gave no answer.
    pub(super) enum Outcome {
        Allowed = "allowed",
        Denied = "denied",
        Remembered = "remembered",
        FailOpen = "fail_open",
        Unavailable = "unavailable",
    }
}
