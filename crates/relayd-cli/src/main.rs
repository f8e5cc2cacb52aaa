//! The `relayd` command. It runs the relay through the library's public API alone.

mod address;
mod admission;
mod amount;
mod bench;
mod certificates;
mod config;
mod derper;
mod duration;
mod keygen;
mod logging;
mod options;
mod proxy;
mod rates;
mod serve;
mod settings;
mod site;
mod summary;
#[cfg(feature = "tailnet")]
mod tailnet;
mod tuning;
mod tunnel;
mod wireguard;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::options::{Action, Cli};

/// Why the command stops, in words for the operator.
#[derive(Debug)]
enum Failure {
    /// The options are wrong, so trying again cannot help.
    Usage(String),
    Other(String),
}

impl From<relayd::Error> for Failure {
    fn from(error: relayd::Error) -> Self {
        match error.kind() {
            relayd::ErrorKind::Invalid => Self::Usage(error.to_string()),
            _ => Self::Other(error.to_string()),
        }
    }
}

fn main() -> ExitCode {
    let (code, message) = match run() {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Usage(message)) => (2, message),
        Err(Failure::Other(message)) => (1, message),
    };
    // Unlike `eprintln!`, this does not panic on a closed pipe.
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn run() -> Result<(), Failure> {
    if let Some(arguments) = derper::arguments() {
        return derper::run(arguments);
    }
    let Cli { action, options } = config::load().map_err(Failure::Usage)?;
    logging::init(options.log_level);
    config::warn_of_misspelt_variables();
    let builder = || settings::builder(&options).map_err(Failure::Usage);
    match action {
        None => {
            let builder = settings::with_secrets(builder()?, &options).map_err(Failure::Usage)?;
            serve::run(builder, read_again, |relay| summary::describe(relay, &options))
        }
        Some(Action::Derper { .. }) => Err(Failure::Usage(
            "derper must be the first argument, since it takes none of relayd's options".to_owned(),
        )),
        Some(Action::Keygen(keygen)) => keygen.run(),
        Some(Action::Tunnel(tunnel)) => tunnel.run(),
        Some(Action::Bench(bench)) => bench.run(),
        Some(Action::DerpMap { format }) => {
            let map = builder()?.derp_map()?;
            summary::caveats(&options).for_each(|caveat| tracing::warn!("{caveat}"));
            print(&map.render(format.into()))
                .map_err(|cause| Failure::Other(format!("cannot write the DERP map: {cause}")))
        }
    }
}

/// The same flags and variables, over what the files hold now.
fn read_again() -> Result<(relayd::Builder, options::LogLevel), String> {
    let options = config::load()?.options;
    Ok((settings::with_secrets(settings::builder(&options)?, &options)?, options.log_level))
}

/// Writes to standard output. A reader that has gone, as `head` does, is no fault.
fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
