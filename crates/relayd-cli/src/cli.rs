//! The whole command line, merged with the variables and the config file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::parser::ValueSource;
use clap::{Arg, Command, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::commands::{bench, derp_map, doctor, drain, init, invite, kick, reload, rotate, usage};
use crate::config::{Layer, file, read_variables, variable_name, with_defaults};
use crate::options::{Options, TABLES, Table};
use crate::values::text::{ADMIN_TOKEN_VARIABLE, variable};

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
    Bench(bench::Bench),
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
        format: derp_map::Format,
        /// Also ask these servers of the region for their entries, by the mesh key
        #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
        with: Vec<String>,
    },
    /// Test a relay step by step, and say how to fix what is broken
    Doctor(doctor::Doctor),
    /// Take no new clients, and move those that are here to the region's other servers
    Drain(drain::Drain),
    /// Set a relay up: write its config and its secret, make its certificate, and print what is left to do
    Init(init::Init),
    /// Invite a host to a tunnel, list the members, or remove one
    Invite(invite::Invite),
    /// Make a private key for `relayd tunnel`, and print its public key
    Keygen(relayd_command::key_file::Keygen),
    /// End a machine's connections and flows now, and keep it out for a time
    Kick(kick::Kick),
    /// Print the manual page, in roff
    Man,
    /// Make the running relay read its options and files again, and say what changed
    Reload(reload::Reload),
    /// Replace the self-signed certificate with no outage, and print the new DERP map entry
    Rotate(rotate::Rotate),
    /// Show the traffic, the clients and the problems of the relay at --admin
    Status {
        /// Print the admin listener's JSON
        #[arg(long)]
        json: bool,
        /// Only show to which relay of a fleet the machines are connected whose name or key starts so
        #[arg(long, value_name = "NAME")]
        machine: Option<String>,
    },
    /// Carry WireGuard or a TCP port to peers through a relay: over UDP or else TLS
    Tunnel(Box<relayd_tunnel::Tunnel>),
    /// Show what each machine and tenant has sent in a month
    Usage(usage::Usage),
}

/// Exits on `--help`, `--version` or a wrong flag.
pub fn load() -> Result<Cli, String> {
    if is_for_tunnel() {
        return load_tunnel();
    }
    let flags = command().get_matches();
    let options: Vec<Arg> = Cli::command().get_arguments().cloned().collect();
    let variables = read_variables(&options)?;
    let checked = flags.subcommand_matches("check").and_then(|check| check.get_one::<PathBuf>("file"));
    let named = checked.or_else(|| flags.get_one("config")).cloned();
    let path = named.or_else(|| variables.get("config")?.first().map(PathBuf::from));
    // For `init` it is the file to write.
    let path = path.filter(|_| flags.subcommand_name() != Some("init"));
    let file = path.as_deref().map(read_file).transpose()?.unwrap_or_default();

    let mut layer = file.options;
    if variable(ADMIN_TOKEN_VARIABLE).is_some() {
        layer.remove("admin-token-file");
    }
    layer.extend(variables);
    merge(layer, &file.tables, std::env::args_os()).map_err(|error| error.to_string())
}

fn is_for_tunnel() -> bool {
    let bare = command().ignore_errors(true).disable_help_flag(true).disable_help_subcommand(true);
    let asks_for_help = std::env::args_os().skip(1).take(2).eq(["help", "tunnel"]);
    asks_for_help || bare.try_get_matches().is_ok_and(|flags| flags.subcommand_name() == Some("tunnel"))
}

/// The tunnel shares only the log's options with the relay, and reads neither its file nor its other variables.
fn load_tunnel() -> Result<Cli, String> {
    let is_shared = |option: &Arg| option.get_long().is_some_and(|name| name.starts_with("log-"));
    let shared: Vec<Arg> =
        Cli::command().get_arguments().filter(|option| is_shared(option)).cloned().collect();
    let command = command().mut_args(|option| {
        let is_global = is_shared(&option);
        option.global(is_global)
    });
    let flags = with_defaults(command, &read_variables(&shared)?).get_matches();
    // An option of the tunnel's that has the same name shows here too.
    let tunnel = <relayd_tunnel::Tunnel as clap::Args>::augment_args(Command::new("tunnel"));
    let is_given = |option: &&Arg| {
        tunnel.get_arguments().all(|own| own.get_id() != option.get_id())
            && flags.value_source(option.get_id().as_str()) == Some(ValueSource::CommandLine)
    };
    if let Some(option) = Cli::command().get_arguments().filter(|option| !is_shared(option)).find(is_given) {
        let name = option.get_long().unwrap_or_default();
        return Err(format!("--{name} is an option of the relay; `relayd tunnel --help` lists the tunnel's"));
    }
    Cli::from_arg_matches(&flags).map_err(|error| error.to_string())
}

fn read_file(path: &Path) -> Result<file::Contents, String> {
    let options: Vec<Arg> = Cli::command().get_arguments().cloned().collect();
    let tables: Vec<_> = TABLES.iter().map(|table| (table.command)()).collect();
    file::read(path, &options, &tables)
}

/// What a config file says, with no flag and no variable.
pub fn load_file(path: &Path) -> Result<(file::Contents, Options), String> {
    let file = read_file(path)?;
    let cli =
        merge(file.options.clone(), &file.tables, ["relayd".into()]).map_err(|error| error.to_string())?;
    Ok((file, cli.options))
}

/// The options that flags and variables set, as they are written. Paths are made absolute.
pub fn given() -> Result<Layer, String> {
    let flags = command().get_matches();
    let options: Vec<Arg> = Cli::command().get_arguments().cloned().collect();
    let mut given = read_variables(&options)?;
    for option in &options {
        let id = option.get_id().as_str();
        let name = option.get_long().unwrap_or_default();
        if flags.value_source(id) == Some(ValueSource::CommandLine) {
            given.insert(
                name.to_owned(),
                flags.get_raw(id).into_iter().flatten().map(OsString::from).collect(),
            );
        }
        let directory = std::env::current_dir().unwrap_or_default();
        for value in given.get_mut(name).into_iter().flatten() {
            *value = file::from_directory(option, value, &directory);
        }
    }
    Ok(given)
}

fn merge(
    options: Layer,
    tables: &[(String, Layer)],
    words: impl IntoIterator<Item = OsString>,
) -> Result<Cli, clap::Error> {
    let mut cli = Cli::from_arg_matches(&with_defaults(command(), &options).try_get_matches_from(words)?)?;
    for Table { command, add } in TABLES {
        for (name, keys) in tables.iter().filter(|(name, _)| name == command().get_name()) {
            add(&mut cli.options, &with_defaults(command(), keys).try_get_matches_from([name])?)?;
        }
    }
    Ok(cli)
}

pub fn command() -> Command {
    Cli::command().mut_args(|arg| {
        let help = format!("{} [env: {}]", arg.get_help().cloned().unwrap_or_default(), variable_name(&arg));
        arg.help(help).global(true)
    })
}
