//! The `RELAYD_*` variable of each flag.

use std::env;

use clap::{Arg, Command};

use super::layer::{Layer, check, name, nearest};
use crate::values::variables::{ADMIN_TOKEN_VARIABLE, variable};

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
