//! One key's logins, each from before admission is asked until its connection ends.
//!
//! The account's lock guards them, so removing a key finds every one of them, at any stage.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use relayd_common::Reason;

use crate::{ConnectionOf, Route};

enum Stage<A> {
    Deciding,
    /// Something changed while admission was being asked, so its answer may be out of date.
    Overtaken,
    /// Admitted, and being handed to its shard.
    Admitted,
    /// Ended before it arrived, for the reason with this index.
    Ended(usize),
    Connected(Arc<ConnectionOf<A>>),
    /// Closed, and kept only because endpoints may still depend on its pass.
    Departed,
}

struct Login<A> {
    id: u32,
    address: SocketAddr,
    pass: Option<Pass>,
    stage: Stage<A>,
}

impl<A> Login<A> {
    fn is_checked_at(&self, ip: IpAddr) -> bool {
        self.pass.is_some() && self.address.ip() == ip
    }

    /// Returns its connection, if it has one.
    fn end(&mut self, reason: impl Reason) -> Option<Arc<ConnectionOf<A>>> {
        match &self.stage {
            Stage::Connected(connection) => {
                connection.request_close(reason);
                return Some(connection.clone());
            }
            Stage::Ended(_) | Stage::Departed => {}
            _ => self.stage = Stage::Ended(reason.index()),
        }
        None
    }
}

pub(crate) struct Logins<A> {
    /// The oldest first.
    list: Vec<Login<A>>,
    last_id: u32,
    /// Goes up whenever the admission answers in flight become stale.
    pub epoch: u32,
    /// Taken from the pass. It is kept after a revocation, because the key's last bytes are still to be billed.
    pub tenant: Option<Arc<str>>,
    /// For a pass that names none.
    pub default_tenant: Option<Arc<str>>,
}

impl<A> Default for Logins<A> {
    fn default() -> Self {
        Self { list: Vec::new(), last_id: 0, epoch: 0, tenant: None, default_tenant: None }
    }
}

impl<A> Logins<A> {
    /// The pass of the latest login that has one.
    pub fn pass(&self) -> Option<&Pass> {
        self.list.iter().rev().find_map(|login| login.pass.as_ref())
    }

    pub fn begin(&mut self, address: SocketAddr) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        // Nearly every key has one, and a vector would start with room for four.
        self.list.reserve_exact(self.list.is_empty().into());
        self.list.push(Login { id: self.last_id, address, pass: None, stage: Stage::Deciding });
        self.last_id
    }

    fn find(&mut self, id: u32) -> Option<&mut Login<A>> {
        self.list.iter_mut().find(|login| login.id == id)
    }

    /// False if admission must be asked again.
    pub fn grant(&mut self, id: u32, pass: Option<Pass>) -> bool {
        let Some(login) = self.find(id) else { return true };
        match login.stage {
            Stage::Overtaken => {
                login.stage = Stage::Deciding;
                return false;
            }
            Stage::Deciding => {
                login.stage = Stage::Admitted;
                login.pass = pass;
                self.tenant = self.default_tenant.clone();
                self.settle();
            }
            _ => {}
        }
        true
    }

    pub fn arrive<R: Reason>(&mut self, id: u32, connection: &Arc<ConnectionOf<A>>) -> Result<(), R> {
        let Some(login) = self.find(id) else { return Ok(()) };
        if let Stage::Ended(index) = login.stage {
            return Err(R::ALL[index]);
        }
        login.stage = Stage::Connected(connection.clone());
        Ok(())
    }

    /// Does nothing to a login that has arrived.
    pub fn give_up(&mut self, id: u32) {
        self.depart(|login| login.id == id && !matches!(login.stage, Stage::Connected(_)));
    }

    pub fn leave(&mut self, route: Route) {
        self.depart(
            |login| matches!(&login.stage, Stage::Connected(connection) if connection.route == route),
        );
    }

    fn depart(&mut self, is_meant: impl Fn(&Login<A>) -> bool) {
        if let Some(login) = self.list.iter_mut().find(|login| is_meant(login)) {
            login.stage = Stage::Departed;
            self.settle();
        }
    }

    fn overtake(&mut self) {
        for login in self.list.iter_mut().filter(|login| matches!(login.stage, Stage::Deciding)) {
            login.stage = Stage::Overtaken;
        }
    }

    pub fn void_answers(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
        self.overtake();
    }

    pub fn unchecked(&self, checked: &[IpAddr]) -> Option<(SocketAddr, Pass)> {
        let mut unchecked = self.list.iter().rev().filter(|login| !checked.contains(&login.address.ip()));
        unchecked.find_map(|login| Some((login.address, login.pass.clone()?)))
    }

    pub fn renew(&mut self, ip: IpAddr, pass: &Pass) {
        for login in self.list.iter_mut().filter(|login| login.is_checked_at(ip)) {
            login.pass = Some(pass.clone());
        }
        self.settle();
    }

    /// Ends the logins from `ip`, and returns their connections.
    pub fn revoke(&mut self, ip: IpAddr, reason: impl Reason) -> Vec<Arc<ConnectionOf<A>>> {
        // A login in flight may have been allowed before this refusal.
        self.overtake();
        let mut connections = Vec::new();
        for login in self.list.iter_mut().filter(|login| login.is_checked_at(ip)) {
            login.pass = None;
            connections.extend(login.end(reason));
        }
        self.settle();
        connections
    }

    pub fn end_all(&mut self, reason: impl Reason) {
        for login in &mut self.list {
            drop(login.end(reason));
        }
    }

    pub fn drop_passes(&mut self) {
        for login in &mut self.list {
            login.pass = None;
        }
        self.settle();
    }

    /// Drops closed logins, unless one holds the key's only pass, and updates the tenant from the pass.
    fn settle(&mut self) {
        let has_departed = |login: &Login<A>| matches!(login.stage, Stage::Departed);
        let holders = self.list.iter().filter(|login| login.pass.is_some());
        let holder = holders.max_by_key(|login| !has_departed(login)).map(|login| login.id);
        self.list.retain(|login| !has_departed(login) || Some(login.id) == holder);
        self.list.shrink_to(2 * self.list.len());
        if let Some(pass) = self.pass() {
            self.tenant = pass.tenant.clone().or_else(|| self.default_tenant.clone());
        }
    }
}

/// How a key got in, from the weakest way to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AdmittedBy {
    /// The relay admits anyone.
    Open,
    /// Its verify URL could not be reached.
    FailOpen,
    /// A tailnet lists it, so that tailnet's grants say what else it may do.
    Netmap,
    /// A keys file, a verifier or the hook allowed it.
    Vouched,
}

impl AdmittedBy {
    pub fn label(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::FailOpen => "fail_open",
            Self::Netmap => "netmap",
            Self::Vouched => "vouched",
        }
    }
}

/// What admission last decided for a key at one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pass {
    pub admitted_by: AdmittedBy,
    /// Identifies the admission source that allowed it.
    pub source: u64,
    pub tenant: Option<Arc<str>>,
}
