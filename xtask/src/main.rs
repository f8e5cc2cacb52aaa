//! Development tasks for relayd.

mod bpf;
mod dist;
mod fuzz;
mod interop;
#[cfg(test)]
mod layers;
mod limits;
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
    /// Build a Debian package, a static binary, an image and the small client in target/dist
    Dist,
    /// Check that the client library and the small client compile for macOS and Windows
    Portable,
    /// Check that each of those, `cargo install --git` and the packaged library give a working relay
    InstallTest,
    /// Run each fuzz target under libFuzzer
    Fuzz {
        /// Only the targets whose names hold this
        #[arg(default_value = "")]
        filter: String,
        /// For each target
        #[arg(long, default_value = "30")]
        seconds: u32,
    },
    /// Hold 15,000 clients under churn and abuse, beside checked traffic
    Soak {
        #[arg(long, default_value = "10")]
        minutes: u32,
        /// In place of the minutes
        #[arg(long, conflicts_with = "minutes")]
        seconds: Option<u64>,
        /// Instead, bring every known fault on two relays at once, each in a cgroup of 128 MiB
        #[arg(long)]
        hostile: bool,
        /// The relay's driver
        #[arg(long, default_value = "auto", value_parser = ["auto", "uring", "epoll"])]
        io: String,
    },
    /// Compile the eBPF program
    Bpf {
        /// Only check that the committed object is what its source gives
        #[arg(long)]
        check: bool,
    },
    /// Rewrite the tables of docs/limits.md
    Limits,
    /// Test kernel TLS, the kernel's WireGuard and kernel forwarding on Debian's kernels, in qemu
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
    /// Install the Helm chart on a real Kubernetes of three nodes, in namespaces, and use it with tailscaled
    ClusterTest,
    /// Measure what stock clients feel when a server of a region drains, is upgraded or is lost, and how soon kicks and quotas spread
    BenchFleet,
    /// Measure BBR and CUBIC through relayd over a lossy link, and one flow over a long one
    BenchCongestion,
    /// Measure how long traffic stops over a restart, a kill, a reload and a change of address
    BenchRestarts,
    /// Measure the loss of UDP bursts with default and with tuned buffers
    BenchUdpBuffers,
    /// Measure what a person gets on lossy, policed and blocked links, with real tailscaled nodes
    BenchLinks {
        /// Passed to `go test`, for example `-rounds 5` or `-bench Bridge`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
    /// Measure one TCP stream between stock clients over derper, Tailscale's peer relay and relayd
    BenchClients {
        /// Passed to `go test`, for example `-count 3`
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        go_test_args: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Dist => dist::build(),
        Task::Portable => dist::check_portable(),
        Task::InstallTest => dist::install_test(),
        Task::Fuzz { filter, seconds } => fuzz::run(seconds, &filter),
        Task::Soak { minutes, seconds, hostile, io } => {
            interop::soak(hostile, seconds.unwrap_or(60 * u64::from(minutes)), &io)
        }
        Task::Bpf { check } => bpf::compile(check),
        Task::Limits => limits::write_page(),
        Task::VmTest { kernel, test_args } => vm::test(&kernel, &test_args),
        Task::Interop { go_test_args } => interop::test(&go_test_args),
        Task::BenchCongestion => interop::bench_link("Congestion"),
        Task::ClusterTest => dist::debug_image().and_then(|image| interop::cluster(&image)),
        Task::BenchFleet => interop::bench_beside_tests("Fleet"),
        Task::BenchRestarts => interop::bench_beside_tests("Interruptions"),
        Task::BenchUdpBuffers => interop::bench_link("UDPBuffers"),
        Task::BenchLinks { go_test_args } => interop::bench_clients("Links", &go_test_args),
        Task::BenchClients { go_test_args } => interop::bench_clients("Stream", &go_test_args),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(cause) => {
            eprintln!("error: {cause}");
            ExitCode::FAILURE
        }
    }
}
