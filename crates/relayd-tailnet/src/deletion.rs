//! What a node does once its administrator has deleted it.

use relayd_wire::key::SecretKey;
use tracing::warn;

use crate::auth_key::fingerprint;
use crate::tailnet::Tailnet;

impl Tailnet {
    /// Drops the netmap of a deleted node, and returns whether to join again. It rejoins only after a restart with
    /// another auth key, or with none, which leads to a login. The keys are kept until then, so a restart also
    /// recovers if the control server has restored the node.
    pub(crate) async fn handle_deletion(&self, was_member: bool) -> bool {
        self.forget_netmap().await;
        let given = fingerprint(self.auth_key.as_ref());
        let known = self.keys.lock().auth_key_fingerprint.clone();
        let has_new_key = known.as_ref().is_some_and(|known| *known != given);
        if was_member || !(has_new_key || self.auth_key.is_none()) {
            self.change_keys(|keys| keys.auth_key_fingerprint = Some(given)).await;
            return false;
        }
        warn!("this node was deleted from the tailnet, so relayd asks to join as a new one");
        let mut keys = self.keys.lock();
        keys.node = SecretKey::generate();
        keys.successor = None;
        keys.registered = false;
        true
    }
}
