//! Writes the config file and the files that it names, all or none.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, fchown};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::User;
use relayd_command::config::spelling;
use toml_edit::{Array, DocumentMut, value};

use super::plan::Plan;
use crate::config::Layer;

use crate::process::Failure;
use crate::values::text;

fn unwritable(path: &Path) -> impl Fn(io::Error) -> Failure {
    move |cause| {
        Failure::Other(format!(
            "cannot write {}: {cause}; run this as root, or give --config and --state-dir",
            path.display()
        ))
    }
}

/// `check` is given the new config, under another name, before it replaces the old.
pub fn write<T>(
    plan: &Plan,
    config: &Path,
    owner: Option<&User>,
    check: impl FnOnce(&Path) -> Result<T, Failure>,
) -> Result<T, Failure> {
    let directory = config.parent().unwrap_or(Path::new("."));
    DirBuilder::new().recursive(true).mode(0o755).create(directory).map_err(unwritable(directory))?;
    let before = if config.exists() { text::read(config).map_err(Failure::Usage)? } else { String::new() };
    let draft = config.with_file_name(".relayd.toml.draft");
    let owner = owner.map(|user| (user.uid.as_raw(), user.gid.as_raw()));
    let (mut mode, mut config_owner) =
        fs::metadata(config).map_or((0o644, None), |old| (old.mode(), Some((old.uid(), old.gid()))));
    // These URLs may hold a password or a token.
    if ["verify-url", "database"].iter().any(|&name| plan.options.contains_key(name)) && mode & 0o004 != 0 {
        (mode, config_owner) = (0o600, owner);
    }
    put(&draft, &edited(&before, &plan.options)?, mode, config_owner)?;

    let files = || plan.secret.iter().chain(&plan.copies);
    let before: Vec<_> = files().map(|(_, path)| (path, text::read(path).ok())).collect();
    let outcome = (|| {
        files().try_for_each(|(text, path)| put(path, &format!("{}\n", text.trim_end()), 0o600, owner))?;
        let checked = check(&draft)?;
        if !plan.options.is_empty() {
            fs::rename(&draft, config).map_err(unwritable(config))?;
        }
        Ok(checked)
    })();
    let _ = fs::remove_file(&draft);
    for (path, old) in before.into_iter().filter(|_| outcome.is_err()) {
        match old {
            Some(old) => put(path, &old, 0o600, owner)?,
            None => drop(fs::remove_file(path)),
        }
    }
    outcome
}

/// Keeps the file's comments and its other keys.
fn edited(before: &str, options: &Layer) -> Result<String, Failure> {
    let mut document: DocumentMut =
        before.parse().map_err(|_| Failure::Usage("the config file is not TOML".into()))?;
    for (name, values) in options {
        let spelt = document.iter().map(|(key, _)| key.to_owned()).find(|key| spelling(key) == *name);
        let texts: Vec<_> = values.iter().map(|value| value.to_string_lossy().into_owned()).collect();
        document[spelt.as_ref().unwrap_or(name)] = match texts.as_slice() {
            [text] => value(text),
            _ => value(Array::from_iter(&texts)),
        };
    }
    Ok(document.to_string())
}

/// The file has its mode before it has its text, and is whole or absent.
fn put(path: &Path, text: &str, mode: u32, owner: Option<(u32, u32)>) -> Result<(), Failure> {
    let unfinished = path.with_added_extension("tmp");
    let _ = fs::remove_file(&unfinished);
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&unfinished)?;
        file.set_permissions(Permissions::from_mode(mode))?;
        owner.map_or(Ok(()), |(user, group)| fchown(&file, Some(user), Some(group)))?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&unfinished, path)
    };
    write().map_err(unwritable(path))
}

/// The library then gives each new file to the directory's owner.
pub fn make_state(path: &Path, owner: Option<&User>) -> Result<(), Failure> {
    if let Ok(found) = fs::metadata(path) {
        return owner.filter(|user| user.uid.as_raw() != found.uid()).map_or(
            Ok(()),
            |User { name, .. }| {
                let path = path.display();
                Err(Failure::Other(format!(
                    "{path} is not {name}'s; run `chown -R {name}: {path}`, and then this again"
                )))
            },
        );
    }
    let make = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        DirBuilder::new().mode(0o700).create(path)?;
        owner.map_or(Ok(()), |user| chown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())))
    };
    make().map_err(unwritable(path))
}

/// certbot's files are root's alone, which would show only at the service's start.
pub fn check_readable(path: &Path, user: &User) -> Result<(), Failure> {
    let as_user =
        Command::new("test").arg("-r").arg(path).uid(user.uid.as_raw()).gid(user.gid.as_raw()).status();
    if as_user.is_ok_and(|status| !status.success()) {
        return Err(Failure::Usage(format!(
            "the user {0} cannot read {1}. Use tls = \"acme\", or have certbot copy the files at each renewal, and name the copies: \
             --deploy-hook 'install -o {0} -m 600 $RENEWED_LINEAGE/fullchain.pem $RENEWED_LINEAGE/privkey.pem /etc/relayd'",
            user.name,
            path.display()
        )));
    }
    Ok(())
}
