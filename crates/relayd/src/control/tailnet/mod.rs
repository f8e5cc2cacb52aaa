//! The relay as a node of one or more tailnets.

mod grants;
mod handles;
mod home;
mod node;
mod presence;
mod store;
mod tailnets;

use std::sync::Arc;
use std::time::SystemTime;

use relayd_common::limits::node::EXPIRY_CHECK;
use relayd_runtime::vital;
use tokio::time::timeout;

pub(crate) use self::handles::Handles;
use self::node::Node;
pub(crate) use self::tailnets::Tailnets;

/// Starts each node's tasks. Call it on the front door's runtime.
pub(crate) fn spawn(handles: Handles) {
    let handles = Arc::new(handles);
    for node in handles.tailnets.nodes.iter().cloned() {
        let handles = handles.clone();
        tokio::spawn(vital(async move {
            tokio::join!(node.control.run(), follow_netmap(&handles, &node), presence::keep(&handles, &node));
        }));
    }
}

/// Acts on each new netmap, and on keys that expire within one.
async fn follow_netmap(handles: &Handles, node: &Node) {
    let mut updates = node.netmap.clone();
    let mut before = (updates.borrow().clone(), SystemTime::now());
    let mut stun_servers = Vec::new();
    loop {
        let (netmap, now) = (updates.borrow_and_update().clone(), SystemTime::now());
        handles.tailnets.netmap_changed.notify_waiters();
        grants::revoke(handles, node, &netmap, now);
        for account in handles.core.table.accounts() {
            // The tenant finds a key that came and went between two looks.
            let was_listed =
                before.0.admits(&account.key, before.1) || account.tenant().as_ref() == Some(&node.name);
            if was_listed && !netmap.admits(&account.key, now) {
                handles.admission.recheck_soon(account);
            }
        }
        let nodes = netmap
            .regions()
            .iter()
            .filter_map(|region| region.nodes.iter().find(|server| server.stun_port.is_some()));
        let servers: Vec<_> =
            nodes.filter_map(|node| Some((home::hosts(node).next()?, node.stun_port?))).collect();
        if servers != stun_servers {
            handles.peer_relay.advertiser.set_stun_servers(&node.name, servers.clone());
            stun_servers = servers;
        }
        before = (netmap, now);
        let _ = timeout(EXPIRY_CHECK, updates.changed()).await;
    }
}
