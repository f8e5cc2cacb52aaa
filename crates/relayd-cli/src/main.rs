//! The `relayd` command. It runs the relay through the library's public API alone.
//!
//! A folder imports only those before it: `values`, `process`, `config`, `options`, `commands`.

mod cli;
mod commands;
mod config;
mod options;
mod process;
mod values;

use std::process::ExitCode;

use clap::CommandFactory;
use relayd_command::{block_on, exit};

use crate::cli::{Action, Cli};
use crate::commands::{derp_map, derper, manual, serve, status};
use crate::process::logging::{self, LogLevel};
use crate::process::{Failure, output};

fn main() -> ExitCode {
    exit(run())
}

fn run() -> Result<(), Failure> {
    process::use_permitted_capabilities();
    let inherited = process::inherited_listeners().map_err(Failure::Usage)?;
    if let Some(arguments) = derper::arguments()? {
        return derper::run(arguments, inherited);
    }
    let Cli { action, options } = cli::load().map_err(Failure::Usage)?;
    logging::init(options.log_level, options.log_format, process::drop_loading_capabilities);
    config::warn_of_misspelt_variables(&Cli::command());
    if matches!(action, None | Some(Action::Check { .. })) {
        values::auth_key::warn_of_unused_secrets();
    }
    let builder = || options.builder_with_secrets().map_err(Failure::Usage);
    match action {
        None => serve::run(builder()?, inherited, read_again, |relay| derp_map::describe(relay, &options)),
        Some(Action::Bench(bench)) => bench.run(),
        Some(Action::Check { .. }) => {
            builder()?.check()?;
            logging::flush();
            output("ok: the options and the files that they name are valid\n")
        }
        Some(Action::Completions { shell }) => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut cli::command(), "relayd", &mut script);
            output(&String::from_utf8_lossy(&script))
        }
        Some(Action::Derper { .. }) => Err(Failure::Usage(
            "derper must be the first argument, since it takes none of relayd's options".to_owned(),
        )),
        Some(Action::DerpMap { format, with }) => block_on(derp_map::run(&options, format, &with)),
        Some(Action::Doctor(doctor)) => block_on(doctor.run(&options)),
        Some(Action::Drain(drain)) => block_on(drain.run(&options)),
        Some(Action::Init(init)) => init.run(cli::given().map_err(Failure::Usage)?, &options, cli::load_file),
        Some(Action::Invite(invite)) => block_on(invite.run(&options)),
        Some(Action::Man) => output(&manual::render(cli::command())),
        Some(Action::Rotate(rotate)) => block_on(rotate.run(&options)),
        Some(Action::Keygen(keygen)) => keygen.run(),
        Some(Action::Kick(kick)) => block_on(kick.run(&options)),
        Some(Action::Usage(usage)) => block_on(usage.run(&options)),
        Some(Action::Reload(reload)) => block_on(reload.run()),
        Some(Action::Status { json, machine }) => block_on(status::run(&options, json, machine.as_deref())),
        Some(Action::Tunnel(tunnel)) => block_on(tunnel.run("relayd tunnel")),
    }
}

/// The same flags and variables, over what the files hold now.
fn read_again() -> Result<(relayd::Builder, LogLevel), String> {
    let options = cli::load()?.options;
    Ok((options.builder_with_secrets()?, options.log_level))
}
