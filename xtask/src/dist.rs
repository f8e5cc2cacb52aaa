//! What users install: a Debian package, a static binary and an OCI image. The scripts in `packaging` make them.

use std::env::consts::ARCH;
use std::path::Path;
use std::process::Command;

use crate::workspace::{Profile, Result, build_relayd, build_relayd_for, root, run, target_directory};

pub fn build() -> Result<()> {
    script("deb/build", &[&build_relayd(Profile::Release)?])?;
    script("image/build", &[&build_relayd_for(Profile::Release, Some(&musl()))?])?;
    let sums = ["-c", "sha256sum relayd_* | tee SHA256SUMS"];
    run(Command::new("sh").args(sums).current_dir(target_directory()?.join("dist")))
}

/// The builds are debug ones, which reuse the work of the tests.
pub fn install_test() -> Result<()> {
    script(
        "install-test",
        &[&build_relayd(Profile::Debug)?, &build_relayd_for(Profile::Debug, Some(&musl()))?],
    )
}

fn musl() -> String {
    format!("{ARCH}-unknown-linux-musl")
}

fn script(name: &str, binaries: &[&Path]) -> Result<()> {
    let mut bash = Command::new("bash");
    bash.arg(Path::new("packaging").join(name)).args(binaries);
    run(bash.current_dir(root()).env("CARGO_TARGET_DIR", target_directory()?))
}
