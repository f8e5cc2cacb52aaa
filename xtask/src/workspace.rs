//! What tasks share: the source tree, the relayd binary and running other programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// An error is a sentence for the person who ran the task.
pub type Result<T> = std::result::Result<T, String>;

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[derive(Clone, Copy)]
pub enum Profile {
    Debug,
    Release,
}

/// Builds the binary and returns its path.
pub fn build_relayd(profile: Profile) -> Result<PathBuf> {
    let (name, directory) = match profile {
        Profile::Debug => ("dev", "debug"),
        Profile::Release => ("release", "release"),
    };
    let cargo = env::var_os("CARGO").unwrap_or_else(|| "cargo".into());
    // With no package named, the features are those of a plain `cargo build`, whose work is reused.
    run(Command::new(cargo).current_dir(root()).args(["build", "--bin", "relayd", "--profile", name]))?;
    Ok(target_directory()?.join(directory).join("relayd"))
}

/// Cargo's target directory, wherever it is: this program is two levels below it.
pub fn target_directory() -> Result<PathBuf> {
    let xtask = env::current_exe().map_err(|error| format!("cannot find the target directory: {error}"))?;
    Ok(xtask.with_file_name(".."))
}

/// Runs a program on this terminal, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.status() {
        Ok(status) if status.success() => Ok(()),
        Ok(status) => Err(format!("{program} failed ({status})")),
        Err(error) => Err(format!("cannot run {program}: {error}; docs/testing.md lists what to install")),
    }
}
