//! The one definition of every option. A field of [`Options`] is a flag, and `config` derives the TOML
//! key and the `RELAYD_*` variable from that flag.

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::address::Listen;

/// A relay for Tailscale and WireGuard: DERP, STUN, the UDP peer relay, a forwarder and a hub.
#[derive(Debug, Parser)]
#[command(name = "relayd", version, after_help = AFTER_HELP, args_override_self = true)]
pub struct Cli {
    #[command(subcommand)]
    pub action: Option<Action>,
    #[command(flatten)]
    pub options: Options,
}

const AFTER_HELP: &str = "\
ADDR is ip:port, [ip]:port, or :port for every interface.
With no arguments relayd serves on loopback only. --hostname makes the defaults public.
Each option is also a key of the config file. A flag beats a variable, which beats the file.";

#[derive(Debug, Subcommand)]
pub enum Action {
    /// Measure the throughput, loss and delay of a DERP server
    Bench(crate::bench::Bench),
    /// Check the options and the files that they name, without opening a port or writing a file
    Check {
        /// The config file, in place of --config
        file: Option<PathBuf>,
    },
    /// Print the script that completes relayd's commands and flags in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
    /// Stand in for derper, with its flags and files; `relayd derper -help` lists them
    Derper {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        flags: Vec<String>,
    },
    /// Print the DERP map entry of a relay that runs with the same options
    DerpMap {
        /// Who reads it
        #[arg(long, ignore_case = true, default_value = "headscale")]
        format: Format,
    },
    /// Test a relay step by step, and say how to fix what is broken
    Doctor(crate::doctor::Doctor),
    /// Make a private key for `relayd tunnel`, and print its public key
    Keygen(crate::keygen::Keygen),
    /// Show the traffic, the clients and the problems of the relay at --admin
    Status {
        /// Print the admin listener's JSON
        #[arg(long)]
        json: bool,
    },
    /// Carry local UDP, such as WireGuard's, to peers through a relay: over UDP or else TLS
    Tunnel(crate::tunnel::Tunnel),
}

#[derive(Debug, Args)]
pub struct Options {
    /// A TOML file of options
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// The DNS name or IP address at which clients reach this host
    #[arg(long, value_name = "NAME|IP")]
    pub hostname: Option<String>,

    /// DERP, on TCP [default: 127.0.0.1:3340, or :443 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    pub listen: Option<Listen>,

    /// Where the certificate comes from [default: self-signed, or files with --cert]
    #[arg(long, value_name = "MODE", ignore_case = true)]
    pub tls: Option<TlsMode>,

    /// The PEM certificate chain, leaf first
    #[arg(long, value_name = "FILE")]
    pub cert: Option<PathBuf>,

    /// The certificate's PEM private key
    #[arg(long, value_name = "FILE")]
    pub key: Option<PathBuf>,

    #[command(flatten)]
    pub certificates: crate::certificates::Certificates,

    #[command(flatten)]
    pub proxies: crate::proxy::Proxies,

    #[command(flatten)]
    pub site: crate::site::Site,

    /// STUN, on UDP [default: 127.0.0.1:3478, or :3478 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    pub stun: Option<Listen>,

    /// The peer relay, on UDP [default: 127.0.0.1:7777, or :7777 with --hostname]
    #[arg(long, value_name = "ADDR|off")]
    pub peer_relay: Option<Listen>,

    /// Where clients reach the peer relay; may be repeated
    #[arg(long, value_name = "HOST:PORT", value_delimiter = ',')]
    pub advertise: Vec<String>,

    #[command(flatten)]
    pub rates: crate::rates::Rates,

    #[cfg(feature = "tailnet")]
    #[command(flatten)]
    pub tailnets: crate::tailnet::Tailnets,

    #[command(flatten)]
    pub admission: crate::admission::Admission,

    /// A file with the secret that the servers of a region share: 64 hexadecimal digits
    #[arg(long, value_name = "FILE")]
    pub mesh_key_file: Option<PathBuf>,

    /// Another server of the region, or a name with the addresses of all; may be repeated
    #[arg(long, value_name = "HOST[:PORT][/DIAL_HOST][#PIN]", value_delimiter = ',')]
    pub mesh_with: Vec<String>,

    #[command(flatten)]
    pub wireguard: crate::wireguard::WireGuard,

    /// Health, metrics and the admin API; needs a token beyond loopback
    #[arg(long, value_name = "ADDR|off", default_value = "127.0.0.1:9340")]
    pub admin: Listen,

    /// A file that holds the admin token, which RELAYD_ADMIN_TOKEN may hold instead
    #[arg(long, value_name = "FILE")]
    pub admin_token_file: Option<PathBuf>,

    /// Where the key and certificate are kept [default: ~/.local/state/relayd]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,

    /// Threads that move packets [default: one for each CPU]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    pub shards: Option<u16>,

    /// The CPUs that those threads are kept on, such as 0,2-3
    #[arg(long, value_name = "auto|off|LIST", default_value = "auto", value_parser = crate::tuning::parse_cpus)]
    pub pin_cpus: relayd::PinCpus,

    /// DERP's congestion control [default: bbr where the kernel permits]
    #[arg(long, value_name = "NAME", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub tcp_congestion: Option<String>,

    /// Each peer-relay socket's buffers [default: 8MiB, or less where memory is short]
    #[arg(long, value_name = "SIZE", value_parser = crate::amount::parse_size)]
    pub udp_buffer: Option<usize>,

    /// The memory to keep within [default: what the machine and the cgroup allow]
    #[arg(long, value_name = "SIZE", value_parser = crate::amount::parse_size)]
    pub memory_limit: Option<usize>,

    /// The I/O driver
    #[arg(long, value_name = "DRIVER", ignore_case = true, default_value = "auto")]
    pub io: Driver,

    /// Whether the kernel encrypts DERP; auto is only where the network card offloads TLS
    #[arg(long, value_name = "WHEN", ignore_case = true, default_value = "auto")]
    pub ktls: Ktls,

    /// How much is logged to standard error
    #[arg(long, value_name = "LEVEL", ignore_case = true, default_value = "info")]
    pub log_level: LogLevel,

    /// The form of each log line
    #[arg(long, value_name = "FORMAT", ignore_case = true, default_value = "text")]
    pub log_format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum TlsMode {
    SelfSigned,
    Acme,
    Files,
    Off,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Driver {
    Auto,
    Uring,
    Epoll,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum LogLevel {
    Off,
    Error,
    #[value(alias = "warning")]
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Format {
    Headscale,
    Tailscale,
}

impl From<Format> for relayd::DerpMapFormat {
    fn from(format: Format) -> Self {
        match format {
            Format::Headscale => Self::Headscale,
            Format::Tailscale => Self::Tailscale,
        }
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Ktls {
    Auto,
    On,
    Off,
}

impl From<Ktls> for relayd::Ktls {
    fn from(ktls: Ktls) -> Self {
        match ktls {
            Ktls::Auto => Self::Auto,
            Ktls::On => Self::On,
            Ktls::Off => Self::Off,
        }
    }
}

impl From<Driver> for relayd::Io {
    fn from(driver: Driver) -> Self {
        match driver {
            Driver::Auto => Self::Auto,
            Driver::Uring => Self::Uring,
            Driver::Epoll => Self::Epoll,
        }
    }
}
