//! Tells a logged-in client what is wrong with its connection, without closing it.

use std::sync::atomic::Ordering::Relaxed;

use relayd_derp::Parcel;
use relayd_derp::login::health;
use relayd_sessions::{Account, Connection};
use tokio::sync::mpsc::error::TrySendError;

use super::{Derp, Message};
use crate::metering::Metering;

const DUPLICATE: &str = "another client is using this node key, and packets go to whichever spoke last. If this \
    machine was cloned, give the copy a key of its own by resetting its state.";

impl Derp {
    /// Sends a Health frame. An empty text says that all is well again. Call it on one of the relay's runtimes.
    pub fn tell(&self, connection: &Connection, text: &str) {
        let inbox = &self.ports[connection.route.shard()].inbox;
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
    pub(super) fn tell_survivor(&self, metering: &Metering, account: &Account) {
        if let [survivor] = &account.connections()[..]
            && survivor.told_of_duplicate.swap(false, Relaxed)
        {
            self.tell(survivor, metering.notice(survivor).unwrap_or_default());
        }
    }
}
