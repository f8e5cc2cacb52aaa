//! Tells a logged-in client what is wrong with its connection, without closing it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use relayd_derp::Parcel;
use relayd_derp::login::health;
use relayd_sessions::metering::Terms;
use relayd_sessions::{Account, Connection};
use tokio::sync::mpsc::error::TrySendError;

use super::mailbox::Message;
use super::server::Derp;

const RELAY_OVER_QUOTA: &str = "This relay has used its monthly traffic quota. Until the month ends (UTC) it only helps to find direct paths.";
const TENANT_OVER_QUOTA: &str = "Your network has used its monthly traffic quota on this relay. Until the month ends (UTC) the relay only helps to find direct paths.";
const MACHINE_OVER_QUOTA: &str = "This machine, or its user or tag, has used its monthly traffic quota on this relay. Until the month ends (UTC) the relay only helps to find direct paths.";
const DUPLICATE: &str = "another client is using this node key, and packets go to whichever spoke last. If this \
    machine was cloned, give the copy a key of its own by resetting its state.";

impl Derp {
    /// Sends a Health frame. An empty text says that all is well again. Call it on one of the relay's runtimes.
    fn tell(&self, connection: &Connection, text: &str) {
        let inbox = &self.shards[connection.route.shard()].inbox;
        let message = Message::Parcel(Parcel::control(connection.route, health(text)));
        if let (Err(TrySendError::Full(message)), Ok(runtime)) =
            (inbox.try_send(message), tokio::runtime::Handle::try_current())
        {
            let inbox = inbox.clone();
            runtime.spawn(async move { inbox.send(message).await.is_ok() });
        }
    }

    /// A client that merely reconnects leaves a silent connection behind, so only a contest is reported.
    pub(super) fn tell_duplicates(&self, account: &Account) {
        for connection in account.connections() {
            if !connection.told_of_duplicate.swap(true, Relaxed) {
                self.tell(&connection, DUPLICATE);
            }
        }
    }

    /// A client shows only the last text, so the end of a contest must not hide that it is over quota.
    pub(super) fn tell_survivor(&self, account: &Account) {
        if let [survivor] = &account.connections()[..]
            && survivor.told_of_duplicate.swap(false, Relaxed)
        {
            self.tell(survivor, self.quota_notice(survivor).unwrap_or_default());
        }
    }

    /// The Health text for a connection, if it is over quota.
    pub(super) fn quota_notice(&self, connection: &Connection) -> Option<&'static str> {
        notice(&self.metering.limiter.if_on()?.terms(), connection)
    }

    /// Tells the clients concerned whenever someone goes over a quota, or is under it again.
    pub async fn announce_quotas(self: Arc<Self>) {
        let mut quotas = self.metering.watch_quotas();
        let mut before = quotas.borrow_and_update().clone();
        while quotas.changed().await.is_ok() {
            let after = quotas.borrow_and_update().clone();
            for (connection, _) in self.core.table.connections() {
                let text = notice(&after, &connection);
                if text != notice(&before, &connection) {
                    self.tell(&connection, text.unwrap_or_default());
                }
            }
            before = after;
        }
    }

    /// Runs `change`, which may give the key another tenant, and tells its clients if that changes their quota.
    pub fn follow_tenant<T>(&self, account: &Account, change: impl FnOnce() -> T) -> T {
        let Some(limiter) = self.metering.limiter.if_on() else { return change() };
        let terms = limiter.terms();
        let is_over = || terms.stops(&account.who());
        let was_over = is_over();
        let outcome = change();
        if is_over() != was_over {
            for connection in account.connections() {
                self.tell(&connection, notice(&terms, &connection).unwrap_or_default());
            }
        }
        outcome
    }
}

fn notice(terms: &Terms, connection: &Connection) -> Option<&'static str> {
    let who = connection.account.who();
    (!connection.is_mesh() && terms.stops(&who)).then(|| match who.tenant.as_deref() {
        _ if terms.is_over_quota(None) => RELAY_OVER_QUOTA,
        tenant if terms.is_over_quota(tenant) => TENANT_OVER_QUOTA,
        _ => MACHINE_OVER_QUOTA,
    })
}
