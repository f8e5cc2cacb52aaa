//! Merges flags, variables and the config file.
//!
//! A variable or a key is checked by its flag's own parser and then becomes that flag's default, so the
//! three accept the same values and a flag wins.

mod file;
pub mod text;

use std::collections::BTreeMap;
use std::env;
use std::error::Error;
use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Arg, ArgMatches, Command, CommandFactory, FromArgMatches};

use crate::options::Cli;
use crate::rates::TenantTable;
#[cfg(feature = "tailnet")]
use crate::tailnet::TailnetTable;

/// Secrets have no flag, because any user can read a command line.
pub const ADMIN_TOKEN_VARIABLE: &str = "RELAYD_ADMIN_TOKEN";
pub const AUTH_KEY_VARIABLE: &str = "TS_AUTHKEY";

/// Values by flag name.
type Layer = BTreeMap<String, Vec<OsString>>;

/// A kind of `[[table]]` in the config file.
struct Table {
    /// Has the table's name, and its keys as flags.
    command: fn() -> Command,
    /// Adds one such table to the options.
    add: fn(&mut Cli, &ArgMatches) -> Result<(), clap::Error>,
}

const TABLES: &[Table] = &[
    Table {
        command: crate::wireguard::GroupTable::command,
        add: |cli, keys| {
            FromArgMatches::from_arg_matches(keys).map(|table| cli.options.wireguard.groups.push(table))
        },
    },
    Table {
        command: TenantTable::command,
        add: |cli, keys| {
            TenantTable::from_arg_matches(keys).map(|table| cli.options.rates.tables.push(table))
        },
    },
    #[cfg(feature = "tailnet")]
    Table {
        command: TailnetTable::command,
        add: |cli, keys| {
            TailnetTable::from_arg_matches(keys).map(|table| cli.options.tailnets.tables.push(table))
        },
    },
];

/// Exits on `--help`, `--version` or a wrong flag.
pub fn load() -> Result<Cli, String> {
    let flags = command().get_matches();
    let options: Vec<Arg> = Cli::command().get_arguments().cloned().collect();
    let variables = read_variables(&options)?;
    let checked = flags.subcommand_matches("check").and_then(|check| check.get_one::<PathBuf>("file"));
    let named = checked.or_else(|| flags.get_one("config")).cloned();
    let path = named.or_else(|| variables.get("config")?.first().map(PathBuf::from));
    let tables: Vec<_> = TABLES.iter().map(|table| (table.command)()).collect();
    let file = path.map(|path| file::read(&path, &options, &tables)).transpose()?.unwrap_or_default();
    let mut layer = file.options;
    if variable(ADMIN_TOKEN_VARIABLE).is_some() {
        layer.remove("admin-token-file");
    }
    layer.extend(variables);
    merge(layer, &file.tables).map_err(|error| error.to_string())
}

fn merge(options: Layer, tables: &[(String, Layer)]) -> Result<Cli, clap::Error> {
    let mut cli = Cli::from_arg_matches(&with_defaults(command(), &options).try_get_matches()?)?;
    for Table { command, add } in TABLES {
        for (name, keys) in tables.iter().filter(|(name, _)| name == command().get_name()) {
            add(&mut cli, &with_defaults(command(), keys).try_get_matches_from([name])?)?;
        }
    }
    Ok(cli)
}

fn with_defaults(command: Command, layer: &Layer) -> Command {
    command.mut_args(|arg| match layer.get(name(&arg)) {
        Some(values) => arg.required(false).default_values(values.clone()),
        None => arg,
    })
}

/// An empty variable counts as unset, as templates and compose files leave them.
pub fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

/// Not an error, since Kubernetes adds `RELAYD_PORT` and the like for a service of that name.
pub fn warn_of_misspelt_variables() {
    let mut known: Vec<_> = Cli::command().get_arguments().map(variable_name).collect();
    known.push(ADMIN_TOKEN_VARIABLE.to_owned());
    for set in env::vars_os().filter_map(|(name, _)| name.into_string().ok()) {
        if set.starts_with("RELAYD_")
            && !set.ends_with("_PORT")
            && let Some((1..=2, meant)) = nearest(&set, known.iter().map(String::as_str))
        {
            tracing::warn!("ignoring the variable {set:?}; did you mean {meant}?");
        }
    }
}

pub fn command() -> Command {
    Cli::command().mut_args(|arg| {
        let help = format!("{} [env: {}]", arg.get_help().cloned().unwrap_or_default(), variable_name(&arg));
        arg.help(help).global(true)
    })
}

fn name(option: &Arg) -> &str {
    option.get_long().unwrap_or_default()
}

fn variable_name(option: &Arg) -> String {
    format!("RELAYD_{}", name(option).to_uppercase().replace('-', "_"))
}

fn read_variables(options: &[Arg]) -> Result<Layer, String> {
    let mut layer = Layer::new();
    for option in options {
        let source = variable_name(option);
        if let Some(value) = variable(&source) {
            let value = value.to_str().map_or_else(|| value.clone(), |text| text.trim().into());
            check(option, &value).map_err(|problem| format!("{source}: {problem}"))?;
            layer.insert(name(option).to_owned(), vec![value]);
        }
    }
    Ok(layer)
}

/// Parses one value alone, so that the message can say where it came from.
fn check(option: &Arg, value: &OsString) -> Result<(), String> {
    let mut flag = OsString::from(format!("--{}=", name(option)));
    flag.push(value);
    let alone = Command::new("relayd").no_binary_name(true).arg(option.clone());
    let Err(error) = alone.try_get_matches_from([flag]) else { return Ok(()) };
    let choices: Vec<_> =
        option.get_possible_values().iter().map(|choice| choice.get_name().to_owned()).collect();
    let fix = match error.source() {
        Some(cause) => cause.to_string(),
        None if choices.is_empty() => "expected text that is not empty".to_owned(),
        None => format!("expected one of {}", choices.join(", ")),
    };
    Err(format!("{value:?} is not valid for {}: {fix}", name(option)))
}

/// The closest of `names`, and how many edits away it is.
fn nearest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> Option<(usize, &'a str)> {
    let likeness = |name: &str| strsim::jaro_winkler(wrong, name);
    let best = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some((strsim::osa_distance(wrong, best), best))
}
