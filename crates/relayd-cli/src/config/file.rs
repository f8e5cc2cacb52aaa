//! The TOML config file.

use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, ValueHint};
use toml::de::{DeTable, DeValue};

use super::{ADMIN_TOKEN_VARIABLE, Layer, check, name, nearest, text};

pub fn read(path: &Path, options: &[Arg]) -> Result<Layer, String> {
    let source = text::read(path)?;
    // Messages give a line's number and never the whole line, which may hold a secret.
    let at = |offset: usize, problem: String| {
        let line = 1 + source.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}: {problem}", path.display())
    };
    let table = DeTable::parse(&source).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        // Text pasted from a web page brings spaces and quotes that only look right.
        let fix = match source.get(offset..).and_then(|rest| rest.chars().next()) {
            Some(odd) if !odd.is_ascii() => format!("retype the character U+{:04X} in ASCII", u32::from(odd)),
            _ => "TOML wants key = \"value\", once for each key".to_owned(),
        };
        at(offset, format!("{}; {fix}", error.message().trim()))
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);

    let directory = path.parent().unwrap_or(Path::new(""));
    let mut layer = Layer::new();
    for (key, value) in entries {
        let option = find(key.get_ref(), options).map_err(|problem| at(key.span().start, problem))?;
        let items = match value.get_ref() {
            DeValue::Array(items) if matches!(option.get_action(), ArgAction::Append) => {
                items.iter().collect()
            }
            _ => vec![value],
        };
        let mut values = Vec::new();
        for item in items {
            let converted = convert(option, item.get_ref(), directory);
            values.push(converted.map_err(|problem| at(item.span().start, problem))?);
        }
        if layer.insert(name(option).to_owned(), values).is_some() {
            return Err(at(key.span().start, format!("{} is set twice; keep one", name(option))));
        }
    }
    Ok(layer)
}

fn find<'a>(key: &str, options: &'a [Arg]) -> Result<&'a Arg, String> {
    let spelt = key.to_lowercase().replace('_', "-");
    let keys = || options.iter().filter(|option| name(option) != "config");
    keys().find(|option| name(option) == spelt).ok_or_else(|| match spelt.as_str() {
        "config" => "a config file cannot name another; remove this key".to_owned(),
        "admin-token" => {
            format!("the token is not kept here; use admin-token-file or {ADMIN_TOKEN_VARIABLE}")
        }
        _ => {
            let (_, meant) = nearest(&spelt, keys().map(name)).unwrap_or_default();
            format!("unknown key {key:?}; the nearest is {meant:?}, and relayd --help lists them all")
        }
    })
}

/// The value as its flag would be given it.
fn convert(option: &Arg, value: &DeValue<'_>, directory: &Path) -> Result<OsString, String> {
    let text: OsString = match value {
        DeValue::String(text) => text.trim().into(),
        DeValue::Integer(number) => number.to_string().into(),
        DeValue::Boolean(flag) => flag.to_string().into(),
        other => {
            return Err(format!("{0} takes no {1}; write {0} = \"value\"", name(option), other.type_str()));
        }
    };
    check(option, &text)?;
    if option.get_value_hint() != ValueHint::AnyPath {
        return Ok(text);
    }
    // A path means the same wherever relayd is started from.
    match (Path::new(&text).strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => Ok(home.join(rest).into()),
        _ => Ok(directory.join(text).into()),
    }
}
