//! `relayd-tunnel`: the same as `relayd tunnel`, in a small program without the server.

use std::process::ExitCode;

use clap::Parser;
use relayd_command::logging::{self, LogFormat, LogLevel};
use relayd_command::{block_on, exit};

/// Carry WireGuard or a TCP port to peers through a relay: over UDP or else TLS
#[derive(Parser)]
#[command(name = "relayd-tunnel", version)]
struct Cli {
    /// How much is logged to standard error
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        ignore_case = true,
        default_value = "info",
        env = "RELAYD_LOG_LEVEL"
    )]
    log_level: LogLevel,

    /// The form of each log line
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        ignore_case = true,
        default_value = "text",
        env = "RELAYD_LOG_FORMAT"
    )]
    log_format: LogFormat,

    #[command(flatten)]
    tunnel: relayd_tunnel::Tunnel,
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    logging::init(cli.log_level, cli.log_format, || {});
    exit(block_on(cli.tunnel.run("relayd-tunnel")))
}
