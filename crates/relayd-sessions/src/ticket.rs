use std::net::SocketAddr;
use std::sync::Arc;

use relayd_common::Reason;

use crate::{Account, Connection, Pass};

/// A login that has not reached its shard. Take it before asking admission, so that no removal can miss it.
pub struct Ticket {
    account: Arc<Account>,
    id: u32,
}

impl Ticket {
    pub fn new(account: Arc<Account>, address: SocketAddr) -> Self {
        let id = account.with_logins(|logins| logins.begin(address));
        Self { account, id }
    }

    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// Records that admission allowed it. Without a pass the login is exempt, and is never checked again.
    ///
    /// False if something changed while admission was being asked: then ask it again.
    #[must_use]
    pub fn grant(&self, pass: Option<Pass>) -> bool {
        self.account.with_logins(|logins| logins.grant(self.id, pass))
    }

    /// Ties the login to its connection, until that leaves the account. Fails if the key was removed meanwhile.
    pub fn redeem<R: Reason>(self, connection: &Arc<Connection>) -> Result<(), R> {
        self.account.with_logins(|logins| logins.arrive(self.id, connection))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.account.with_logins(|logins| logins.give_up(self.id));
    }
}
