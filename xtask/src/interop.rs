//! Runs the Go tests in `tests/interop`.

use std::ffi::OsString;
use std::process::Command;
use std::{env, fs, path};

use crate::workspace::{self, Result};

/// The binary under test. It avoids the `RELAYD_` prefix, which is for relayd's own settings.
const BINARY_VARIABLE: &str = "INTEROP_RELAYD";
/// The network namespace that the tests must not find themselves in.
const OUTER_NAMESPACE_VARIABLE: &str = "INTEROP_OUTER_NETNS";

pub fn run(go_test_args: &[OsString]) -> Result<()> {
    let unshare = unshare_command()?;
    let outer_namespace = fs::read_link("/proc/self/ns/net")
        .map_err(|error| format!("cannot read /proc/self/ns/net: {error}; mount /proc"))?;
    let relayd = match env::var_os(BINARY_VARIABLE) {
        Some(given) => path::absolute(given).map_err(|error| format!("{BINARY_VARIABLE}: {error}"))?,
        None => workspace::build_relayd()?,
    };
    // `-exec` wraps only the test binary, so the compiler can still download modules.
    workspace::run(
        Command::new("go")
            .current_dir(workspace::root().join("tests/interop"))
            .env(BINARY_VARIABLE, relayd)
            .env(OUTER_NAMESPACE_VARIABLE, outer_namespace)
            .args(["test", "-count=1", "-vet=off", "-exec", &unshare])
            .args(go_test_args),
    )
}

/// The way to start a program in a new network namespace: as root, or else through a user namespace.
fn unshare_command() -> Result<String> {
    let mut refusal = String::new();
    for flags in ["-n", "-rn"] {
        let output = Command::new("unshare")
            .args([flags, "true"])
            .output()
            .map_err(|error| format!("cannot run unshare: {error}; install util-linux"))?;
        if output.status.success() {
            return Ok(format!("unshare {flags}"));
        }
        refusal = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    }
    Err(format!(
        "cannot make a network namespace ({refusal}); run as root with CAP_SYS_ADMIN and CAP_NET_ADMIN, \
         or allow unprivileged user namespaces"
    ))
}
