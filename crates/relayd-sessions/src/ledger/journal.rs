//! What accounts have sent since the last collection, and the names that stay with them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use relayd_common::Reason;
use relayd_wire::key::NodeKey;

use crate::Who;

/// Keys that stay under the rules for a name that they have had.
const HELD_NAMES: usize = 16_384;

relayd_common::reasons! {
    pub enum Protocol {
        Derp = "derp",
        Mesh = "mesh",
        PeerRelay = "peer_relay",
        Hub = "wireguard_hub",
        Forward = "wireguard_forward",
    }
}

/// By protocol.
pub type Bytes = [u64; Protocol::ALL.len()];

/// A key has had a name that a rule goes by. The tenant is part of it, because any control server can list any key.
pub type HeldName = (Option<Arc<str>>, NodeKey, String);

/// An account, as the journal sees it.
pub(crate) trait Counting: Send + Sync {
    /// Moves its counts to the journal.
    fn enter_counts(&self);
}

/// A handle. Its lock is the last that anyone takes.
#[derive(Clone, Default)]
pub struct Journal(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    /// The accounts that have counts. A collection costs nothing for all the others.
    active: Vec<Weak<dyn Counting>>,
    entries: Vec<(Arc<Who>, Bytes)>,
    collector: Option<Waker>,
    /// The names that rules go by.
    ruled: BTreeSet<String>,
    held: BTreeSet<HeldName>,
    /// The changes of `held` that are not stored yet, and whether each was added.
    unsaved: BTreeMap<HeldName, bool>,
    has_renames: bool,
}

impl State {
    fn hold(&mut self, name: HeldName) {
        if self.ruled.contains(&name.2) && self.held.len() < HELD_NAMES && self.held.insert(name.clone()) {
            self.unsaved.insert(name, true);
        }
    }
}

impl Journal {
    #[cold]
    pub(crate) fn note_active(&self, account: Weak<dyn Counting>) {
        let mut state = self.0.lock();
        state.active.push(account);
        let collector = state.collector.take();
        drop(state);
        if let Some(collector) = collector {
            collector.wake();
        }
    }

    pub(crate) fn enter(&self, who: Arc<Who>, bytes: Bytes) {
        self.0.lock().entries.push((who, bytes));
    }

    /// Ready once there is something to collect.
    pub fn poll_active(&self, cx: &Context<'_>) -> Poll<()> {
        let mut state = self.0.lock();
        state.collector = state.active.is_empty().then(|| cx.waker().clone());
        if state.active.is_empty() { Poll::Pending } else { Poll::Ready(()) }
    }

    pub fn collect(&self) -> Vec<(Arc<Who>, Bytes)> {
        let active = std::mem::take(&mut self.0.lock().active);
        for account in active.iter().filter_map(Weak::upgrade) {
            account.enter_counts();
        }
        std::mem::take(&mut self.0.lock().entries)
    }

    /// Holds each of its names that a rule goes by, and gives it those that are held from before.
    pub fn identify(&self, mut who: Who) -> Who {
        let mut state = self.0.lock();
        let Some(key) = who.key.filter(|_| !state.ruled.is_empty()) else { return who };
        let present = who.machine.as_ref().map(|machine| machine.name().to_ascii_lowercase());
        for name in who.former_names.drain(..).chain(present.clone()) {
            state.hold((who.tenant.clone(), key, name));
        }
        let held = state.held.range((who.tenant.clone(), key, String::new())..);
        let own = held.take_while(|held| (&held.0, held.1) == (&who.tenant, key)).map(|held| &held.2);
        who.former_names = own.filter(|&name| Some(name) != present.as_ref()).cloned().collect();
        who
    }

    /// Lets go of the names that no rule goes by any more. Every account must then be identified again.
    pub fn set_ruled_names(&self, ruled: BTreeSet<String>) {
        let State { held, unsaved, ruled: in_force, .. } = &mut *self.0.lock();
        unsaved.extend(held.extract_if(.., |held| !ruled.contains(&held.2)).map(|name| (name, false)));
        *in_force = ruled;
    }

    pub fn restore_held_names(&self, names: Vec<HeldName>) {
        self.0.lock().held.extend(names);
    }

    /// For a store that has lost them.
    pub fn mark_held_names_unsaved(&self) {
        let State { held, unsaved, .. } = &mut *self.0.lock();
        unsaved.extend(held.iter().map(|name| (name.clone(), true)));
    }

    /// Gives `save` the changes of the held names, and forgets those that it has stored.
    pub fn save_held_names<E>(
        &self,
        save: impl FnOnce(&BTreeMap<HeldName, bool>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut changes = std::mem::take(&mut self.0.lock().unsaved);
        save(&changes).inspect_err(|_| {
            let unsaved = &mut self.0.lock().unsaved;
            changes.append(unsaved);
            *unsaved = changes;
        })
    }

    pub(crate) fn note_rename(&self) {
        self.0.lock().has_renames = true;
    }

    /// Whether an account in use has come to stand for someone else since this was last asked.
    pub fn take_renames(&self) -> bool {
        std::mem::take(&mut self.0.lock().has_renames)
    }
}
