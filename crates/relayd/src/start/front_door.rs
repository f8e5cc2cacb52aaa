//! The thread of the multi-thread runtime, on which everything but the packet path runs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use relayd_common::limits::problems::LOOK;
use relayd_common::limits::shard::DRAIN;
use relayd_runtime::vital;
use tokio::net::TcpListener;
use tokio::time::timeout;

use super::threads::Ready;
use crate::Tls;
use crate::base::budget::Shares;
use crate::base::ktls::Offload;
use crate::base::listen::Listeners;
#[cfg(feature = "tailnet")]
use crate::control::tailnet;
use crate::control::{Control, allocator, drain, kick, mesh};
use crate::dataplane::Kernel;
use crate::edge::site::Pages;
use crate::edge::{front_door, plain_http};
use crate::report::{Detail, admin, server_report};
use crate::services::Services;

/// How long the start waits for restored endpoints' keys to be admitted again. The rest follow as they are.
const RESTORE_WAIT: Duration = Duration::from_millis(500);

pub(super) struct FrontDoor {
    pub services: Arc<Services>,
    pub shares: Arc<Shares>,
    pub listeners: Listeners,
    pub threads: usize,
    pub ktls: Option<Offload>,
    pub pages: Arc<Pages>,
}

impl FrontDoor {
    pub fn run(self, ready: &Ready) -> io::Result<()> {
        // Before the runtime makes its threads, which inherit them.
        Kernel::drop_capabilities();
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(self.threads).thread_name("relayd-door").enable_all().build()?;
        let services = self.services.clone();
        let shares = self.shares.clone();
        services.front_door.get_or_init(|| runtime.handle().clone());
        let served = runtime.block_on(async {
            let _ = timeout(RESTORE_WAIT, tokio::spawn(vital(services.flow_store.clone().restore()))).await;
            self.spawn_tasks();
            self.spawn_listeners()?;
            let _ = ready.send(Ok(()));
            services.core.stopping.run_until_cancelled(shares.keep_trimming()).await;
            if let Some(fleet) = &services.control.fleet {
                fleet.leave().await;
            }
            Ok(())
        });
        runtime.shutdown_timeout(DRAIN);
        services.udp.kernel.finish();
        services.core.ledger.save(services.core.now());
        services.core.ledger.close();
        #[cfg(feature = "tailnet")]
        services.tailnet.tailnets.finish();
        served
    }

    fn spawn_tasks(&self) {
        let Services { identity, derp, control: Control { admission, allocator, .. }, udp, .. } =
            &*self.services;
        tokio::spawn(vital(allocator::serve(
            allocator.clone(),
            admission.clone(),
            derp.clone(),
            identity.key.clone(),
        )));
        tokio::spawn(vital(identity.clone().maintain(self.services.addresses)));
        tokio::spawn(vital(derp.clone().announce_quotas()));
        tokio::spawn(vital(admission.clone().keep_checking()));
        tokio::spawn(vital(mesh::maintain(self.services.control.mesh.clone())));
        tokio::spawn(vital(self.services.flow_store.clone().keep_saving()));
        for service in udp.all() {
            tokio::spawn(vital(service.maintain()));
        }
        tokio::spawn(vital(drain::follow(derp.clone(), udp.peer_relay.clone())));
        if let Some(fleet) = self.services.control.fleet.clone() {
            let reporter = self.services.reporter.clone();
            tokio::spawn(vital(
                fleet.keep_in_step(move || server_report(&reporter.snapshot(Detail::Process))),
            ));
        }
        let steered = udp.clone();
        tokio::spawn(vital(async move {
            steered.peer_relay.bridge.keep_steering(|| steered.kernel.count()).await
        }));
        let services = self.services.clone();
        tokio::spawn(vital(async move {
            loop {
                tokio::time::sleep(LOOK).await;
                kick::follow(&services.derp, &services.udp);
                services.monitor.look();
            }
        }));
        self.pages.bootstrap.keep_fresh();
        self.services.metering.spawn();
        #[cfg(feature = "tailnet")]
        tailnet::spawn(&self.services.tailnet);
    }

    fn spawn_listeners(self) -> io::Result<()> {
        let services = &self.services;
        if let Some(listener) = self.listeners.derp {
            let handles = front_door::Handles {
                edge: services.reporter.edge.clone(),
                ktls: self.ktls,
                shares: self.shares.clone(),
                identity: services.identity.clone(),
                metering: services.metering.clone(),
                derp: services.derp.clone(),
                control: services.control.clone(),
                pages: self.pages.clone(),
            };
            front_door::spawn(handles, listener, self.threads)?;
        }
        if let Some(listener) = self.listeners.admin {
            tokio::spawn(vital(admin::serve(
                services.admin_token.clone(),
                services.reporter.clone(),
                services.monitor.clone(),
                TcpListener::from_std(listener)?,
            )));
        }
        if let Some(listener) = self.listeners.http {
            let derp_port =
                services.settings.public_derp_port.or(services.addresses.derp.map(|address| address.port()));
            let service = plain_http::PlainHttp {
                connections: self.shares.budget.http_connections,
                https_port: derp_port.filter(|&port| port != 443 && services.settings.tls != Tls::Off),
                identity: services.identity.clone(),
                pages: self.pages,
                derp: services.derp.clone(),
            };
            tokio::spawn(vital(plain_http::serve(Arc::new(service), TcpListener::from_std(listener)?)));
        }
        Ok(())
    }
}
