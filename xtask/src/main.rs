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
    /// Test relayd against Tailscale's own Go code, in a new network namespace
    Interop {
        /// Passed to `go test`, for example `-v -run Stun`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Interop { go_test_args } => interop::run(&go_test_args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        }
    }
}
