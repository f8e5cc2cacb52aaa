//! Getting over the expiry of the node key.

use std::time::SystemTime;

use relayd_common::limits::tailnet::{BACKOFF_MAX, BACKOFF_MIN};
use relayd_dial::Backoff;
use tokio::sync::watch;

use crate::control::Control;
use crate::fault::Fault;
use crate::session::Session;

impl Session<'_> {
    /// The stream stays open meanwhile, because an administrator may extend the old key instead.
    pub async fn renew_once_expired(&self, control: &Control, mut expired: watch::Receiver<bool>) {
        loop {
            let _ = expired.wait_for(|&expired| expired).await;
            let renewal = async {
                let fix = "relayd asks for a new one. Or extend the old one in the admin console.";
                self.note(&Fault::rejected("this node's key has expired", fix));
                let mut backoff = Backoff::new([BACKOFF_MIN, BACKOFF_MAX]);
                while let Err(fault) = self.register(control).await {
                    self.note(&fault);
                    self.pause(&mut backoff).await;
                }
            };
            tokio::select! {
                () = renewal => return,
                _ = async { expired.wait_for(|&expired| !expired).await.is_ok() } => {}
            }
        }
    }

    /// Mends those refusals of a netmap that come of key expiry.
    pub async fn recover(&self, control: &Control, fault: Fault) -> Result<(), Fault> {
        let tailnet = self.tailnet;
        if fault.state != "rejected" {
            return Err(fault);
        }
        // The server may have taken the new key, and its answer been lost.
        let successor = tailnet.keys.lock().successor.clone();
        if let Some(successor) = successor {
            match tailnet.ask_for_map(control, successor.node_key(), false).await {
                Ok(_) => {
                    tailnet.adopt(successor).await;
                    return Ok(());
                }
                Err(other) if other.state != "rejected" => return Err(other),
                Err(_) => {}
            }
        }
        let own = tailnet.netmap.borrow().contents.own.clone();
        if !fault.is_deletion() && own.is_some_and(|own| own.expired(SystemTime::now())) {
            return self.register(control).await;
        }
        Err(fault)
    }
}
