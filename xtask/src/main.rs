//! Development tasks for relayd.

mod interop;
mod vm;
mod workspace;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;

/// Development tasks for relayd.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Test kernel TLS on a Debian kernel, in qemu
    VmTest {
        /// Boot the kernel in this package instead; repeat it if the modules are in another
        #[arg(long, value_name = "DEB")]
        kernel: Vec<PathBuf>,
        /// Passed to the test binary, for example part of a test's name
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        test_args: Vec<String>,
    },
    /// Test relayd against Tailscale's own Go code, in a new network namespace
    Interop {
        /// Passed to `go test`, for example `-v -run Stun`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
    /// Measure BBR and CUBIC through relayd over a lossy link, and one flow over a long one
    BenchCongestion,
    /// Measure the loss of UDP bursts with default and with tuned buffers
    BenchUdpBuffers,
    /// Measure one TCP stream between stock clients over derper, Tailscale's peer relay and relayd
    BenchClients {
        /// Passed to `go test`, for example `-count 3`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::VmTest { kernel, test_args } => vm::test(&kernel, &test_args),
        Task::Interop { go_test_args } => interop::test(&go_test_args),
        Task::BenchCongestion => interop::bench_link("Congestion"),
        Task::BenchUdpBuffers => interop::bench_link("UDPBuffers"),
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
