//! Short-lived keys with which `relayd doctor` tests a private relay.

use std::collections::BTreeSet;
use std::sync::Arc;

use parking_lot::Mutex;
use relayd_common::limits::operator::{GUEST_LIFETIME, GUESTS};
use relayd_derp::Close;
use relayd_wire::key::SecretKey;
use tokio::time::sleep;

use crate::NodeKey;
use crate::context::Context;

#[derive(Default)]
pub(super) struct Guests(Mutex<BTreeSet<NodeKey>>);

impl Guests {
    pub fn admits(&self, key: &NodeKey) -> bool {
        self.0.lock().contains(key)
    }
}

/// `None` while there are too many. The relay makes the keys, so that nobody's own key can be let in this way.
pub(crate) fn invite(context: &Arc<Context>) -> Option<[SecretKey; 2]> {
    let secrets = [(); 2].map(|()| SecretKey::generate());
    let keys = secrets.each_ref().map(SecretKey::node_key);
    let mut guests = context.admission.guests.0.lock();
    if guests.len() + keys.len() > GUESTS {
        return None;
    }
    guests.extend(keys);
    tracing::info!(?keys, "guests are admitted for {GUEST_LIFETIME:?}");
    tokio::spawn(see_out(context.clone(), keys));
    Some(secrets)
}

async fn see_out(context: Arc<Context>, keys: [NodeKey; 2]) {
    sleep(GUEST_LIFETIME).await;
    context.admission.guests.0.lock().retain(|key| !keys.contains(key));
    for key in &keys {
        crate::derp::close_key(&context, key, Close::Revoked);
    }
}
