use std::collections::{BTreeSet, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, RwLock};
use relayd_common::limits::problems::RECENT;
use relayd_common::{Moment, Reason, Tally};
use relayd_sessions::{Account, AdmittedBy, Who};
use tokio::sync::Notify;

use super::sources::{Kind, Method, Outcome, Sources};
use crate::api::invalid;
use crate::base::core::Core;
use crate::control::directory::Directory;
use crate::dataplane::derp::Derp;
use crate::dataplane::peer_relay::PeerRelay;
use crate::{Applicant, Error, Machine, NodeKey};

/// Refused keys that are remembered.
const REFUSED_KEYS: usize = 64;
/// Refusals of one key that make it a problem.
const REFUSALS: u32 = 2;

pub(crate) struct Admission {
    pub(super) core: Arc<Core>,
    pub(super) directory: Arc<dyn Directory>,
    pub(super) derp: Arc<Derp>,
    pub(super) peer_relay: Arc<PeerRelay>,
    sources: RwLock<Arc<Sources>>,
    pub(super) replaced: Notify,
    pub(super) guests: Mutex<BTreeSet<NodeKey>>,
    /// Keys that were admitted until a netmap dropped them, and keys that never were, which anyone can make up.
    pub(super) dropped: Mutex<Refused>,
    pub(super) unknown: Mutex<Refused>,
    /// One for each [`Kind`].
    pub(super) outcomes: Vec<Tally<Outcome>>,
}

impl Admission {
    pub fn new(
        sources: Sources,
        directory: Arc<dyn Directory>,
        derp: Arc<Derp>,
        peer_relay: Arc<PeerRelay>,
    ) -> Arc<Self> {
        let admission = Arc::new(Self {
            core: derp.core.clone(),
            directory,
            derp,
            peer_relay,
            sources: RwLock::new(Arc::new(sources)),
            replaced: Notify::new(),
            guests: Mutex::default(),
            dropped: Mutex::default(),
            unknown: Mutex::default(),
            outcomes: Kind::ALL.iter().map(|_| Tally::default()).collect(),
        });
        let (table, weak) = (&admission.core.table, Arc::downgrade(&admission));
        table.screen.get_or_init(|| Box::new(move |key| weak.upgrade().is_some_and(|it| it.keeps_out(key))));
        table.has_blocks.store(!admission.core.ledger.blocks.is_empty(), Relaxed);
        admission
    }

    /// For a key that has not logged in here, by what the sources know of it without being asked.
    fn keeps_out(&self, key: &NodeKey) -> bool {
        let tenant = self.sources().list.iter().find_map(|source| match &source.method {
            Method::Tailnets => self.directory.tenant_of(key).map(Some),
            Method::KeysFile(file) => file.entry(key).map(|tenant| tenant.or(source.tenant.clone())),
            _ => None,
        });
        let (blocks, now) = (&self.core.ledger.blocks, self.core.clock.now());
        let who = Who {
            key: Some(*key),
            tenant: tenant.clone().flatten(),
            machine: self.machine_of(key),
            ..Who::default()
        };
        blocks.refusal(&self.core.table.journal.identify(who), now).is_some()
            || (tenant.is_none() && blocks.has_found(key, now))
    }

    /// Whether it can tell who may come in.
    pub fn is_ready(&self) -> bool {
        let tailnets = self.directory.sessions();
        tailnets.is_empty()
            || tailnets.iter().any(|tailnet| tailnet.state == "connected" || tailnet.peers > 0)
    }

    pub(super) fn sources(&self) -> Arc<Sources> {
        self.sources.read().clone()
    }

    /// From the first source that knows a name for it.
    pub fn machine_of(&self, key: &NodeKey) -> Option<Machine> {
        self.sources().list.iter().find_map(|source| match &source.method {
            Method::Tailnets => self.directory.machine_of(key),
            Method::KeysFile(file) => file.machine(key),
            Method::Members(members) => members.name_of(key).map(|name| Machine::new(&name, None, &[])),
            Method::Verifier(verifier) => verifier.machine(key),
            Method::Hook(_) => None,
        })
    }

    /// The keys that keep trying to log in and that no tailnet lists, each with its address: those that one did
    /// list, and the rest.
    pub fn unlisted_keys(&self) -> [Vec<String>; 2] {
        [&self.dropped, &self.unknown].map(|refused| {
            let keys = refused.lock().persistent(self.core.clock.now()).into_iter();
            let unlisted = keys.filter(|(key, _)| self.directory.tenant_of(key).is_none());
            unlisted.map(|(key, address)| format!("{key} from {}", address.ip())).collect()
        })
    }

    pub fn verifiers_down(&self) -> Vec<String> {
        self.sources().down().map(ToString::to_string).collect()
    }

    /// The labels of each kind of source and outcome, and how often it came.
    pub fn counts(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        Kind::ALL.iter().zip(&self.outcomes).flat_map(|(kind, tally)| {
            Outcome::ALL.iter().map(|&outcome| (kind.label(), outcome.label(), tally.get(outcome)))
        })
    }

    /// An emptied or half-written config file must not open a private relay.
    pub fn check_stays_private(&self, sources: &Sources) -> Result<(), Error> {
        if sources.is_open_unasked() && !self.sources().is_open() {
            return Err(invalid(
                "no source of admission is left, so anyone could use DERP. If that is meant, set admit-anyone.",
            ));
        }
        Ok(())
    }

    /// Puts new sources in force, and has every admitted key checked against them.
    pub fn replace(&self, mut sources: Sources) {
        let before = self.sources();
        sources.inherit(&before);
        let opened = sources.is_open() && !before.is_open();
        *self.sources.write() = Arc::new(sources);
        self.core.table.void_answers();
        self.replaced.notify_one();
        if opened {
            tracing::warn!("the relay is no longer private: {}", self.describe());
        }
    }

    /// Whether a key got in unvouched, on a relay that also has members.
    pub fn is_stranger(&self, account: &Account) -> bool {
        account.pass().is_some_and(|pass| pass.admitted_by <= AdmittedBy::FailOpen)
            && !self.sources().list.is_empty()
    }

    pub fn describe(&self) -> String {
        let sources = self.sources();
        if sources.is_open() {
            return "anyone who can reach the listener may use DERP".into();
        }
        let names: Vec<_> = sources.list.iter().map(|source| source.to_string()).collect();
        let names = names.join(if sources.require_all { " and " } else { " or " });
        let unless = if sources.fail_open { ", or anyone while a verify URL is unreachable," } else { "" };
        format!("only clients admitted by {names}{unless} may use DERP")
    }
}

// The keys that no tailnet listed when they last tried to log in.

/// The latest first.
#[derive(Default)]
pub(super) struct Refused(VecDeque<Entry>);

struct Entry {
    key: NodeKey,
    address: SocketAddr,
    count: u32,
    latest: Moment,
}

impl Refused {
    pub fn note(&mut self, &Applicant { key, address, .. }: &Applicant, now: Moment) {
        let before = self.0.iter().find(|entry| entry.key == key).map_or(0, |entry| entry.count);
        self.forget(&key);
        self.0.truncate(REFUSED_KEYS - 1);
        self.0.push_front(Entry { key, address, count: before.saturating_add(1), latest: now });
    }

    pub fn has(&self, key: &NodeKey) -> bool {
        self.0.iter().any(|entry| entry.key == *key)
    }

    pub fn forget(&mut self, key: &NodeKey) {
        self.0.retain(|entry| entry.key != *key);
    }

    /// Those that keep trying, as a node does and a scanner or the doctor does not.
    pub fn persistent(&self, now: Moment) -> Vec<(NodeKey, SocketAddr)> {
        let keeps_trying = |entry: &&Entry| entry.count >= REFUSALS && now.since(entry.latest) < RECENT;
        self.0.iter().filter(keeps_trying).map(|entry| (entry.key, entry.address)).collect()
    }
}
