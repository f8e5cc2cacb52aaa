//! What users install: a Debian package, a static binary, an image and the small client. The scripts in `packaging` make them.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::workspace::{self, Profile, Result, build_relayd, cargo, output, root, run, target_directory};

pub fn build() -> Result<()> {
    script("deb/build", &[&build_relayd(Profile::Release)?])?;
    script("image/build", &[&workspace::build("relayd", Profile::Release, Some(&musl()))?])?;
    client()?;
    let sums = ["-c", "sha256sum relayd[-_]* | tee SHA256SUMS"];
    run(Command::new("sh").args(sums).current_dir(target_directory()?.join("dist")))
}

/// Built by itself, so that it gets none of the features that the server asks of their dependencies.
fn client() -> Result<()> {
    run(cargo().args(["build", "--package=relayd-tunnel", "--profile=small", "--target", &musl()]))?;
    let built = target_directory()?.join(musl()).join("small/relayd-tunnel");
    script("client", &[&built])
}

/// Type-checks the client library and the small client for other systems. aws-lc's C is left out, since it needs their SDKs.
pub fn check_portable() -> Result<()> {
    let metadata = output(cargo().args(["pkgid", "aws-lc-sys"]))?;
    let links =
        format!("aws_lc_{}", metadata.trim().rsplit('@').next().unwrap_or_default().replace('.', "_"));
    for target in ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"] {
        let mut check = cargo();
        check.args(["clippy", "--package=relayd-client", "--package=relayd-tunnel", "--target", target]);
        for stand_in in ["rustc-cfg=['universal', 'aws_lc_has_native_private_seed']", "include=''"] {
            check.arg("--config").arg(format!("target.{target}.{links}.{stand_in}"));
        }
        run(check.args(["--", "-D", "warnings"]))?;
    }
    Ok(())
}

/// The builds are debug ones, which reuse the work of the tests.
pub fn install_test() -> Result<()> {
    script(
        "install-test",
        &[&build_relayd(Profile::Debug)?, &workspace::build("relayd", Profile::Debug, Some(&musl()))?],
    )
}

/// The image, of a debug build. Returns its archive.
pub fn debug_image() -> Result<PathBuf> {
    let binary = workspace::build("relayd", Profile::Debug, Some(&musl()))?;
    let beside = target_directory()?.join("debug");
    let mut build = Command::new("packaging/image/build");
    Ok(output(build.arg(binary).current_dir(root()).env("CARGO_TARGET_DIR", beside))?.trim().into())
}

fn musl() -> String {
    format!("{ARCH}-unknown-linux-musl")
}

fn script(name: &str, binaries: &[&Path]) -> Result<()> {
    let mut bash = Command::new("bash");
    bash.arg(Path::new("packaging").join(name)).args(binaries);
    run(bash.current_dir(root()).env("CARGO_TARGET_DIR", target_directory()?))
}
