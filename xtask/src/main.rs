//! Development tasks for relayd.

mod interop;
mod workspace;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Development tasks for relayd.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Measure one TCP stream between stock clients over derper, Tailscale's peer relay and relayd
    BenchClients {
        /// Passed to `go test`, for example `-count 3`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Interop { go_test_args } => interop::test(&go_test_args),
        Task::BenchClients { go_test_args } => interop::bench_clients(&go_test_args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        }
    }
}
