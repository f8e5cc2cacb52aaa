//! Short-lived keys with which `relayd doctor` tests a private relay.

use std::sync::Arc;

use relayd_common::limits::operator::{GUEST_LIFETIME, GUESTS};
use relayd_derp::Close;
use relayd_wire::key::SecretKey;

use super::service::Admission;
use crate::NodeKey;

impl Admission {
    /// `None` while there are too many. The relay makes the keys, so that nobody's own key can be let in this way.
    pub fn add_guests(self: &Arc<Self>) -> Option<[SecretKey; 2]> {
        let secrets = [(); 2].map(|()| SecretKey::generate());
        let keys = secrets.each_ref().map(SecretKey::node_key);
        let mut guests = self.guests.lock();
        if guests.len() + keys.len() > GUESTS {
            return None;
        }
        guests.extend(keys);
        tracing::info!(?keys, "guests are admitted for {GUEST_LIFETIME:?}");
        tokio::spawn(self.clone().expire_guests(keys));
        Some(secrets)
    }

    async fn expire_guests(self: Arc<Self>, keys: [NodeKey; 2]) {
        tokio::time::sleep(GUEST_LIFETIME).await;
        self.guests.lock().retain(|key| !keys.contains(key));
        for key in &keys {
            self.derp.close_key(key, Close::Revoked);
        }
    }
}
