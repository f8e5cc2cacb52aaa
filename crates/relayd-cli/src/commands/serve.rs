use std::net::TcpListener;
use std::{io, thread};

use relayd::{Builder, Relay};
use relayd_common::shortage;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::admin;
use super::door::Door;
use super::reload::{Changes, Outcome, RELOAD_RETRY, reply, socket_name};
use crate::process::logging::{self, LogLevel};
use crate::process::{self, Failure, drop_loading_capabilities, print};

/// Runs the relay until SIGTERM or SIGINT. On SIGHUP or `relayd reload` it applies what `read_again` gives.
pub fn run(
    builder: Builder,
    inherited: Vec<TcpListener>,
    read_again: impl Fn() -> Result<(Builder, LogLevel), String>,
    summary: impl FnOnce(&Relay) -> String,
) -> Result<(), Failure> {
    let no_signals = |cause: io::Error| Failure::Other(format!("cannot listen for signals: {cause}"));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(no_signals)?;
    runtime.block_on(async {
        // Before any port opens, so that whoever sees the relay can also signal it.
        let mut terminate = signal(SignalKind::terminate()).map_err(no_signals)?;
        let mut interrupt = signal(SignalKind::interrupt()).map_err(no_signals)?;
        let mut hang_up = signal(SignalKind::hangup()).map_err(no_signals)?;
        let warn = |cause: &io::Error| tracing::warn!("`relayd reload` will not work, but SIGHUP does: {cause}");
        let requests = Door::open(&socket_name(std::process::id())).inspect_err(warn).unwrap_or_default();
        let relay = inherited.into_iter().fold(builder, Builder::inherit_listener).start()?;
        drop_loading_capabilities();
        let handing_out = admin::hand_out_token(&relay);
        print_in_background(summary(&relay));
        process::notify(NotifyState::Ready);
        let reloads = async {
            loop {
                let caller = tokio::select! {
                    Some(()) = hang_up.recv() => None,
                    caller = requests.next() => Some(caller),
                };
                let cause = if caller.is_some() { "request" } else { "SIGHUP" };
                let attempt =
                    || read_again().and_then(|(builder, level)| reload(&relay, builder, level, cause));
                let outcome = retry_while_short(attempt).await;
                if let Some(why) = outcome.as_ref().err() {
                    relay.note_refused_reload(why);
                }
                if let Some(caller) = caller {
                    reply(caller, &outcome).await;
                }
            }
        };
        let name = tokio::select! {
            _ = terminate.recv() => "SIGTERM",
            _ = interrupt.recv() => "SIGINT",
            _ = async { tokio::join!(reloads, handing_out, process::feed_watchdog(&relay)) } => "the end of signals",
        };
        tracing::info!("draining on {name}");
        process::notify(NotifyState::Stopping);
        relay.shutdown_async().await;
        Ok(())
    })
}

/// Standard output may be a full pipe, and signals must work all the same.
fn print_in_background(summary: String) {
    let warn = |cause: io::Error| {
        tracing::warn!("cannot print the DERP map entry: {cause}; relayd derp-map prints it again");
    };
    thread::Builder::new().spawn(move || print(&summary).unwrap_or_else(warn)).map_or_else(warn, drop);
}

/// A reload may carry a revocation, so one that fails for a shortage on this host is tried until that is over.
async fn retry_while_short(reload: impl Fn() -> Outcome) -> Outcome {
    let mut has_warned = false;
    loop {
        let (cause, is_shortage) = match shortage::watch(&reload) {
            Ok(changes) => return Ok(changes),
            Err(failure) => failure,
        };
        if !is_shortage {
            tracing::error!("reload failed, and nothing changed: {cause}");
            tracing::error!("no key is revoked until that is corrected and SIGHUP is sent again");
            return Err(cause);
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::error!(
                "reload failed for lack of descriptors or memory, and is tried until it works: {cause}"
            );
        }
        tokio::time::sleep(RELOAD_RETRY).await;
    }
}

fn reload(relay: &Relay, builder: Builder, level: LogLevel, cause: &str) -> Outcome {
    let reloaded = relay.reconfigure(builder).map_err(|error| error.to_string())?;
    logging::set_level(level);
    let names = |methods: Vec<&str>| methods.into_iter().map(option_name).collect::<Vec<_>>();
    let changes = Changes { changed: names(reloaded.changed), needs_restart: names(reloaded.needs_restart) };
    if !changes.needs_restart.is_empty() {
        tracing::warn!("these changes need a restart: {}", changes.needs_restart.join(", "));
    }
    tracing::info!(changed = ?changes.changed, "reloaded on {cause}");
    Ok(changes)
}

/// The library names a setting by its builder method.
fn option_name(method: &str) -> String {
    match method {
        "derp" => "listen".to_owned(),
        "wireguard" => "wireguard-hub".to_owned(),
        "admin_token" | "mesh_key" | "database_password" => format!("the {}", method.replace('_', " ")),
        _ => method.replace('_', "-"),
    }
}
