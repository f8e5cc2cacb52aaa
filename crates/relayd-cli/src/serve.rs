use std::io;

use relayd::Builder;
use tokio::signal::unix::{SignalKind, signal};

use crate::options::Options;
use crate::{Failure, print, settings, summary};

/// Runs the relay until SIGTERM or SIGINT.
pub fn run(builder: Builder, options: &Options) -> Result<(), Failure> {
    let builder = settings::with_secrets(builder, options).map_err(Failure::Usage)?;
    let no_signals = |cause: io::Error| Failure::Other(format!("cannot listen for signals: {cause}"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(no_signals)?;
    runtime.block_on(async {
        // Before any port opens, so that whoever sees the relay can also stop it cleanly.
        let mut terminate = signal(SignalKind::terminate()).map_err(no_signals)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(no_signals)?;
        let relay = builder.start()?;
        if let Err(cause) = print(&summary::describe(&relay, options)) {
            tracing::warn!("cannot print the DERP map entry: {cause}; relayd derp-map prints it again");
        }
        let name = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
        };
        tracing::info!("draining on {name}");
        relay.shutdown_async().await;
        Ok(())
    })
}
