//! What tasks share: the source tree, the relayd binary and running other programs.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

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

pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(root());
    cargo
}

/// Builds the binary and returns its path.
pub fn build_relayd(profile: Profile) -> Result<PathBuf> {
    build("relayd", profile, None)
}

pub fn build(program: &str, profile: Profile, target: Option<&str>) -> Result<PathBuf> {
    let (name, directory) = match profile {
        Profile::Debug => ("dev", "debug"),
        Profile::Release => ("release", "release"),
    };
    // With no package named, the features are those of a plain `cargo build`, whose work is reused.
    run(cargo()
        .args(["build", "--bin", program, "--profile", name])
        .args(target.map(|it| format!("--target={it}"))))?;
    Ok(target_directory()?.join(target.unwrap_or_default()).join(directory).join(program))
}

/// Cargo's target directory, wherever it is: this program is two levels below it.
pub fn target_directory() -> Result<PathBuf> {
    let xtask = env::current_exe().map_err(|error| format!("cannot find the target directory: {error}"))?;
    xtask.ancestors().nth(2).map(Path::to_owned).ok_or_else(|| "cannot find the target directory".into())
}

/// Runs a program on this terminal, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    output(command.stdout(Stdio::inherit())).map(drop)
}

/// The same, but returns what it writes to standard output.
pub fn output(command: &mut Command) -> Result<String> {
    let program = command.get_program().to_string_lossy().into_owned();
    match command.stderr(Stdio::inherit()).output() {
        Ok(output) if output.status.success() => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(output) => Err(format!("{program} failed ({})", output.status)),
        Err(error) => Err(format!("cannot run {program}: {error}; docs/testing.md lists what to install")),
    }
}
