//! The values that one source gives to flags.

use std::collections::BTreeMap;
use std::env;
use std::error::Error;
use std::ffi::OsString;

use clap::{Arg, Command};

use crate::values::text::{ADMIN_TOKEN_VARIABLE, variable};

/// Values by flag name.
pub type Layer = BTreeMap<String, Vec<OsString>>;

pub fn with_defaults(command: Command, layer: &Layer) -> Command {
    command.mut_args(|arg| match layer.get(name(&arg)) {
        Some(values) => arg.required(false).default_values(values.clone()),
        None => arg,
    })
}

pub fn name(option: &Arg) -> &str {
    option.get_long().unwrap_or_default()
}

/// Parses one value alone, so that the message can say where it came from.
pub fn check(option: &Arg, value: &OsString) -> Result<(), String> {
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
pub fn nearest<'a>(wrong: &str, names: impl Iterator<Item = &'a str>) -> Option<(usize, &'a str)> {
    let likeness = |name: &str| strsim::jaro_winkler(wrong, name);
    let best = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
    Some((strsim::osa_distance(wrong, best), best))
}

// The `RELAYD_*` variable of each flag.

pub fn variable_name(option: &Arg) -> String {
    format!("RELAYD_{}", name(option).to_uppercase().replace('-', "_"))
}

pub fn read_variables(options: &[Arg]) -> Result<Layer, String> {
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

/// Not an error, since Kubernetes adds `RELAYD_PORT` and the like for a service of that name.
pub fn warn_of_misspelt_variables(command: &Command) {
    let mut known: Vec<_> = command.get_arguments().map(variable_name).collect();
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
