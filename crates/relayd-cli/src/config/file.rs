//! The TOML config file.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use clap::{Arg, ArgAction, Command, ValueHint};
use relayd_command::config::{resolve, spelling, syntax_fix};
use relayd_common::tenant;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::layer::{Layer, check, name, nearest};
use crate::values::text::{self, ADMIN_TOKEN_VARIABLE};

/// What a file sets.
#[derive(Default)]
pub struct Contents {
    pub options: Layer,
    /// Each `[[table]]`, under its name.
    pub tables: Vec<(String, Layer)>,
}

/// Each of `tables` may appear any number of times, with its arguments as keys.
pub fn read(path: &Path, options: &[Arg], tables: &[Command]) -> Result<Contents, String> {
    parse(path, &text::read(path)?, options, tables)
}

fn parse(path: &Path, source: &str, options: &[Arg], tables: &[Command]) -> Result<Contents, String> {
    let reader = Reader { path, source, options, tables };
    let root = DeTable::parse(source).map_err(|error| {
        let offset = error.span().map_or(0, |span| span.start);
        let fix = syntax_fix(source, offset);
        reader.at(offset, format!("{}; {fix}", error.message().trim()))
    })?;
    let mut contents = Contents::default();
    for entry in entries(root.get_ref()) {
        match tables.iter().find(|table| table.get_name() == spelling(entry.key)) {
            Some(table) => reader.add_tables(table, &entry, &mut contents.tables)?,
            None => reader.set(None, &entry, &mut contents.options)?,
        }
    }
    Ok(contents)
}

struct Entry<'a> {
    key: &'a str,
    offset: usize,
    value: &'a Spanned<DeValue<'a>>,
}

/// In the file's order, so that the first fault is the one reported.
fn entries<'a>(table: &'a DeTable<'a>) -> Vec<Entry<'a>> {
    let mut entries: Vec<_> = table
        .iter()
        .map(|(key, value)| Entry { key: key.get_ref(), offset: key.span().start, value })
        .collect();
    entries.sort_by_key(|entry| entry.offset);
    entries
}

struct Reader<'a> {
    path: &'a Path,
    source: &'a str,
    options: &'a [Arg],
    tables: &'a [Command],
}

impl<'a> Reader<'a> {
    /// Messages give a line's number and never the whole line, which may hold a secret.
    fn at(&self, offset: usize, problem: String) -> String {
        let line = 1 + self.source.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("{}, line {line}: {problem}", self.path.display())
    }

    fn add_tables(
        &self,
        table: &'a Command,
        entry: &Entry,
        out: &mut Vec<(String, Layer)>,
    ) -> Result<(), String> {
        let kind = table.get_name();
        let misshapen = || self.at(entry.offset, format!("write [[{kind}]] above the keys of each {kind}"));
        let DeValue::Array(items) = entry.value.get_ref() else { return Err(misshapen()) };
        for item in items.iter() {
            let DeValue::Table(keys) = item.get_ref() else { return Err(misshapen()) };
            let mut layer = Layer::new();
            entries(keys).iter().try_for_each(|entry| self.set(Some(table), entry, &mut layer))?;
            let mut required = table.get_arguments().filter(|key| key.is_required_set()).map(name);
            if let Some(key) = required.find(|key| !layer.contains_key(*key)) {
                return Err(self.at(item.span().start, format!("this [[{kind}]] needs a {key} = \"value\"")));
            }
            out.push((kind.to_owned(), layer));
        }
        Ok(())
    }

    fn set(&self, table: Option<&'a Command>, entry: &Entry, layer: &mut Layer) -> Result<(), String> {
        let option = self.find(table, entry.key).map_err(|problem| self.at(entry.offset, problem))?;
        let items = match entry.value.get_ref() {
            DeValue::Array(items) if matches!(option.get_action(), ArgAction::Append) => {
                items.iter().collect()
            }
            _ => vec![entry.value],
        };
        let directory = self.path.parent().unwrap_or(Path::new(""));
        let mut values = Vec::new();
        for item in items {
            let converted = convert(option, item.get_ref(), directory);
            values.push(converted.map_err(|problem| self.at(item.span().start, problem))?);
        }
        match layer.insert(name(option).to_owned(), values) {
            Some(_) => Err(self.at(entry.offset, format!("{} is set twice; keep one", name(option)))),
            None => Ok(()),
        }
    }

    fn find(&self, table: Option<&'a Command>, key: &str) -> Result<&'a Arg, String> {
        let spelt = spelling(key);
        let keys: Vec<_> = match table {
            Some(table) => table.get_arguments().collect(),
            None => self.options.iter().filter(|option| name(option) != "config").collect(),
        };
        let names = keys.iter().map(|option| name(option));
        keys.iter().copied().find(|option| name(option) == spelt).ok_or_else(|| {
            match (spelt.as_str(), table) {
                ("config", _) => "a config file cannot name another; remove this key".to_owned(),
                ("admin-token", _) => {
                    format!("the token is not kept here; use admin-token-file or {ADMIN_TOKEN_VARIABLE}")
                }
                ("auth-key" | "authkey", _) => {
                    "the auth key is not kept here; use auth-key-file or TS_AUTHKEY".into()
                }
                (_, Some(table)) if self.options.iter().any(|option| name(option) == spelt) => {
                    format!("{spelt} is no key of [[{}]]; move it above the first table", table.get_name())
                }
                (_, Some(table)) => {
                    let (_, meant) = nearest(&spelt, names).unwrap_or_default();
                    format!("unknown key {key:?} in [[{}]]; the nearest is {meant:?}", table.get_name())
                }
                (_, None) => {
                    let names = names.chain(self.tables.iter().map(Command::get_name));
                    let (_, meant) = nearest(&spelt, names).unwrap_or_default();
                    format!(
                        "unknown key {key:?}; the nearest is {meant:?}, and relayd --help lists the options"
                    )
                }
            }
        })
    }
}

/// The value as its flag would be given it.
fn convert(option: &Arg, value: &DeValue<'_>, directory: &Path) -> Result<OsString, String> {
    let text: OsString = match value {
        DeValue::String(text) => text.trim().into(),
        DeValue::Integer(number) => number.to_string().into(),
        DeValue::Float(number) => number.to_string().into(),
        DeValue::Boolean(flag) => flag.to_string().into(),
        other => {
            return Err(format!("{0} takes no {1}; write {0} = \"value\"", name(option), other.type_str()));
        }
    };
    check(option, &text)?;
    Ok(from_directory(option, &text, directory))
}

/// Makes a relative path start at `directory`, and leaves any other kind of value alone.
pub fn from_directory(option: &Arg, text: &OsStr, directory: &Path) -> OsString {
    if option.get_value_hint() != ValueHint::AnyPath {
        return text.into();
    }
    let text = text.to_string_lossy();
    let takes_tenant =
        option.get_value_names().into_iter().flatten().any(|name| name.starts_with("[TENANT=]"));
    let (tenant, path) = if takes_tenant { tenant::split(&text) } else { (None, &*text) };
    let mut value = OsString::from(tenant.map(|tenant| format!("{tenant}=")).unwrap_or_default());
    value.push(resolve(Path::new(path), directory));
    value
}

#[cfg(test)]
mod fuzz {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn config_files_and_every_value() {
        let options: Vec<Arg> = crate::cli::Cli::command().get_arguments().cloned().collect();
        let tables: Vec<_> = crate::options::TABLES.iter().map(|table| (table.command)()).collect();
        let seeds = [
            "Listen = ':443'\nstun = '[::1]:1'\nshards = 2\npin_cpus = '0,2-3'\nvarz = true",
            "key-rate = '80 Mbit/s'\nudp-buffer = '1.5MiB'\nconnection-rate = 0.5\ntcp-keepalive = '1h2.5µs'",
            "allow-keys-file = ['lab=~/keys']\nwireguard-forward = [':1=a:2']\nhome = 'https://a'",
            "[[tenant]]\nname = 'a'\nmonthly-quota = '1TB'\n[[wireguard-group]]\nname = 'b'\npeers = ['c']",
        ];
        relayd_fuzz::text(&seeds, |source| match parse(Path::new("f"), source, &options, &tables) {
            Ok(contents) => {
                assert!(contents.options.keys().all(|key| options.iter().any(|option| name(option) == key)))
            }
            Err(problem) => assert!(problem.starts_with("f, line "), "{problem}"),
        });
    }
}
