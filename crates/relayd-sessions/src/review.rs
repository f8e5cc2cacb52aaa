use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use relayd_common::Reason;
use relayd_common::limits::admission::RECHECKED_ADDRESSES;

use crate::logins::Logins;
use crate::{Account, Connection, Pass};

/// One recheck of a key, address by address. Whoever makes it stale must schedule another.
pub struct Review {
    account: Arc<Account>,
    epoch: u32,
    checked: Vec<IpAddr>,
}

/// What the caller must still do after admission refused a key.
pub struct Revocation {
    /// They are marked for closing, and their shards must be woken.
    pub connections: Vec<Arc<Connection>>,
    /// Whether the key has no pass left, so that its endpoints must end.
    pub is_total: bool,
}

impl Review {
    /// Voids any earlier one, and the answers that the key's logins are waiting for.
    pub fn begin(account: Arc<Account>) -> Self {
        let epoch = account.with_logins(|logins| {
            logins.void_answers();
            logins.epoch
        });
        Self { account, epoch, checked: Vec::new() }
    }

    /// The next address to ask about, and the pass that it has. Logins from one IP address share an answer.
    pub fn next_address(&mut self) -> Option<(SocketAddr, Pass)> {
        let next = self.unless_void(|logins| logins.unchecked(&self.checked))??;
        self.checked.push(next.0.ip());
        (self.checked.len() <= RECHECKED_ADDRESSES).then_some(next)
    }

    pub fn renew(&self, address: SocketAddr, pass: &Pass) {
        self.unless_void(|logins| logins.renew(address.ip(), pass));
    }

    /// None if this review is void.
    pub fn revoke(&self, address: SocketAddr, reason: impl Reason) -> Option<Revocation> {
        self.unless_void(|logins| {
            let connections = logins.revoke(address.ip(), reason);
            Revocation { connections, is_total: logins.pass().is_none() }
        })
    }

    fn unless_void<T>(&self, act: impl FnOnce(&mut Logins<Account>) -> T) -> Option<T> {
        self.account.with_logins(|logins| (logins.epoch == self.epoch).then(|| act(logins)))
    }
}
