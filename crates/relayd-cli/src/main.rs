//! The `relayd` command. It runs the relay through the library's public API alone.

mod address;
mod admin;
mod admission;
mod amount;
mod bench;
mod certificates;
mod config;
mod derper;
mod doctor;
mod duration;
mod keygen;
mod logging;
mod options;
mod proxy;
mod rates;
mod serve;
mod settings;
mod site;
mod status;
mod summary;
mod systemd;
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
    let outcome = run();
    logging::flush();
    let (code, message) = match outcome {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Usage(message)) => (2, message),
        Err(Failure::Other(message)) => (1, message),
    };
    // Unlike `eprintln!`, this does not panic on a closed pipe.
    let _ = writeln!(io::stderr(), "error: {message}");
    ExitCode::from(code)
}

fn run() -> Result<(), Failure> {
    let inherited = systemd::inherited_listeners().map_err(Failure::Usage)?;
    if let Some(arguments) = derper::arguments() {
        return derper::run(arguments, inherited);
    }
    let Cli { action, options } = config::load().map_err(Failure::Usage)?;
    logging::init(options.log_level, options.log_format);
    config::warn_of_misspelt_variables();
    let builder = || settings::builder(&options).map_err(Failure::Usage);
    let whole_builder = || settings::with_secrets(builder()?, &options).map_err(Failure::Usage);
    match action {
        None => {
            serve::run(whole_builder()?, inherited, read_again, |relay| summary::describe(relay, &options))
        }
        Some(Action::Bench(bench)) => bench.run(),
        Some(Action::Check { .. }) => {
            whole_builder()?.check()?;
            logging::flush();
            output("ok: the options and the files that they name are valid\n")
        }
        Some(Action::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut config::command(), "relayd", &mut script);
            output(&String::from_utf8_lossy(&script))
        }
        Some(Action::Derper { .. }) => Err(Failure::Usage(
            "derper must be the first argument, since it takes none of relayd's options".to_owned(),
        )),
        Some(Action::DerpMap { format }) => {
            let map = builder()?.derp_map()?;
            summary::caveats(&options).for_each(|caveat| tracing::warn!("{caveat}"));
            output(&map.render(format.into()))
        }
        Some(Action::Doctor(doctor)) => block_on(doctor.run(&options)),
        Some(Action::Keygen(keygen)) => keygen.run(),
        Some(Action::Status { json }) => block_on(status::run(&options, json)),
        Some(Action::Tunnel(tunnel)) => block_on(tunnel.run()),
    }
}

fn block_on(command: impl Future<Output = Result<(), Failure>>) -> Result<(), Failure> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| Failure::Other(format!("cannot start: {cause}")))?;
    let outcome = runtime.block_on(command);
    // A look-up of a name may be under way, and cannot be cancelled.
    runtime.shutdown_background();
    outcome
}

/// The same flags and variables, over what the files hold now.
fn read_again() -> Result<(relayd::Builder, options::LogLevel), String> {
    let options = config::load()?.options;
    Ok((settings::with_secrets(settings::builder(&options)?, &options)?, options.log_level))
}

/// Prints a command's result.
fn output(text: &str) -> Result<(), Failure> {
    print(text).map_err(|cause| Failure::Other(format!("cannot write to standard output: {cause}")))
}

/// Writes to standard output. A reader that has gone, as `head` does, is no fault.
fn print(text: &str) -> io::Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}
