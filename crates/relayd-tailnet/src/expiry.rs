//! Recovery from an expired node key.

use std::time::SystemTime;

use crate::control::Control;
use crate::fault::Fault;
use crate::tailnet::Tailnet;

impl Tailnet {
    /// Renews the node key if its expiry is why the netmap was refused. Any other fault is returned.
    pub(crate) async fn recover_from_expiry(&self, control: &Control, fault: Fault) -> Result<(), Fault> {
        if !fault.is_rejection() {
            return Err(fault);
        }
        // The server may have accepted the new key in a reply that was lost.
        let successor = self.keys.lock().successor.clone();
        if let Some(successor) = successor {
            match self.request_map(control, successor.node_key(), false).await {
                Ok(_) => {
                    self.adopt(successor).await;
                    return Ok(());
                }
                Err(other) if !other.is_rejection() => return Err(other),
                Err(_) => {}
            }
        }
        let own = self.netmap.borrow().contents.own.clone();
        if !fault.is_deletion() && own.is_some_and(|own| own.expired(SystemTime::now())) {
            return self.register(control).await;
        }
        Err(fault)
    }
}
