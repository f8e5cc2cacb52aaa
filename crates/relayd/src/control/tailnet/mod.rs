//! The relay as a node of one or more [`tailnets`].
//!
//! Each [`node`] logs in and follows its netmap. It stays reachable in its [`home`] region, where peers ask it for
//! endpoints, and allocates for those that have [`grants`].

mod grants;
mod home;
mod node;
mod presence;
mod tailnets;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use relayd_common::offload::Offloads;
use relayd_derp::Close;
use relayd_runtime::vital;
use relayd_sessions::{Account, AdmittedBy, EndpointEnd};
use tokio::time::timeout;

use self::node::Node;
use self::tailnets::Prepared;
pub(crate) use self::tailnets::{Handles, Tailnets};

/// Between checks for nodes whose keys have expired.
const EXPIRY_CHECK: Duration = Duration::from_secs(10);

/// Starts each node's tasks. Call it on the front door's runtime.
pub(crate) fn spawn(handles: &Arc<Handles>) {
    for node in handles.tailnets.nodes.read().iter() {
        spawn_node(handles.clone(), node.clone());
    }
}

fn spawn_node(handles: Arc<Handles>, node: Arc<Node>) {
    tokio::spawn(vital(async move {
        let work = async {
            tokio::join!(node.control.run(), follow_netmap(&handles, &node), presence::keep(&handles, &node))
        };
        node.removed.run_until_cancelled(work).await;
    }));
}

/// Puts a reload's nodes in force. Call it in the context of the front door's runtime. It waits for the disk.
pub(crate) fn replace(handles: &Arc<Handles>, Prepared(nodes): Prepared) {
    let before = std::mem::replace(&mut *handles.tailnets.nodes.write(), nodes.clone());
    let is_in = |list: &[Arc<Node>], node: &Arc<Node>| list.iter().any(|other| Arc::ptr_eq(other, node));
    for gone in before.iter().filter(|node| !is_in(&nodes, node)) {
        gone.removed.cancel();
        let mut leases = std::mem::take(&mut *gone.leases.lock());
        if let Some(successor) = nodes.iter().find(|node| node.name == gone.name) {
            // Its own netmap decides about them.
            successor.leases.lock().append(&mut leases);
            continue;
        }
        gone.control.finish();
        handles.peer_relay.advertiser.set_stun_servers(&gone.name, Vec::new());
        for vni in leases.into_keys() {
            handles.peer_relay.end_endpoint(vni, EndpointEnd::Revoked);
        }
        let is_member = |account: &Arc<Account>| {
            account.pass().is_some_and(|pass| {
                pass.admitted_by == AdmittedBy::Netmap && pass.tenant.as_ref() == Some(&gone.name)
            })
        };
        for account in handles.core.table.accounts().into_iter().filter(is_member) {
            for connection in account.expel(Close::Revoked).iter() {
                handles.derp.close(connection, Close::Revoked);
            }
        }
    }
    for node in nodes.iter().filter(|node| !is_in(&before, node)) {
        spawn_node(handles.clone(), node.clone());
    }
    follow_offloads(handles);
}

/// The attributes speak of the host, so what any tailnet forbids is forbidden for all.
fn follow_offloads(handles: &Handles) {
    let nodes = handles.tailnets.nodes.read();
    let allowed = nodes.iter().map(|node| node.netmap.borrow().offloads()).fold(Offloads::ALL, Offloads::and);
    handles.core.offloads.follow_control(allowed);
}

/// Acts on each new netmap, and on keys that expire within one.
async fn follow_netmap(handles: &Handles, node: &Node) {
    let mut updates = node.netmap.clone();
    let mut before = (updates.borrow().clone(), SystemTime::now());
    let mut stun_servers = Vec::new();
    loop {
        let (netmap, now) = (updates.borrow_and_update().clone(), SystemTime::now());
        handles.tailnets.netmap_changed.notify_waiters();
        follow_offloads(handles);
        grants::revoke(handles, node, now);
        for account in handles.core.table.accounts() {
            // The tenant finds a key that came and went between two looks.
            let was_listed =
                before.0.admits(&account.key, before.1) || account.tenant().as_ref() == Some(&node.name);
            if account.tenant().as_ref() == Some(&node.name)
                && let Some(machine) = netmap.machine(&account.key)
            {
                handles.derp.follow_tenant(&account, || account.set_machine(Some(machine)));
            }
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
