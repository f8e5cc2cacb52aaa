//! Runs the Go tests and benchmarks in `tests/interop`.

use std::ffi::OsString;
use std::process::Command;
use std::{env, fs, path, thread};

use crate::workspace::{self, Profile, Result};

/// The binary under test. It avoids the `RELAYD_` prefix, which is for relayd's own settings.
const BINARY_VARIABLE: &str = "INTEROP_RELAYD";
/// Tailscale's DERP server, at the version in `go.mod`.
const DERPER_VARIABLE: &str = "INTEROP_DERPER";
/// Tailscale's monitor of DERP regions, likewise.
const DERPPROBE_VARIABLE: &str = "INTEROP_DERPPROBE";
const TAILSCALED_VARIABLE: &str = "INTEROP_TAILSCALED";
/// wireguard-go, for `wg-quick`.
const WIREGUARD_VARIABLE: &str = "INTEROP_WIREGUARD";
/// The network namespace that the tests must not find themselves in.
const OUTER_NAMESPACE_VARIABLE: &str = "INTEROP_OUTER_NETNS";

pub fn test(go_test_args: &[OsString]) -> Result<()> {
    // Tests mostly wait for clients' timers, so several share a CPU. With many more, starved clients give up their paths.
    let at_once = 6 * thread::available_parallelism().map_or(1, usize::from);
    let mut command = go_test(".", Profile::Debug)?;
    workspace::run(command.arg(format!("-parallel={at_once}")).arg("-timeout=30m").args(go_test_args))
}

pub fn bench_clients(benchmark: &str, go_test_args: &[OsString]) -> Result<()> {
    workspace::run(
        go_test("bench", Profile::Release)?
            .args(["-bench", benchmark, "-benchtime=1x", "-timeout=0"])
            .args(go_test_args),
    )
}

pub fn bench_beside_tests(benchmark: &str) -> Result<()> {
    workspace::run(go_test(".", Profile::Release)?.args([
        "-run=^$",
        "-bench",
        benchmark,
        "-benchtime=1x",
        "-timeout=0",
    ]))
}

pub fn cluster(image: &path::Path) -> Result<()> {
    workspace::run(go_test("cluster", Profile::Debug)?.args(["-v", "-timeout=30m", "-image"]).arg(image))
}

pub fn bench_link(benchmark: &str) -> Result<()> {
    workspace::run(go_test("links", Profile::Release)?.args(["-bench", benchmark, "-benchtime=1x"]))
}

pub fn soak(hostile: bool, seconds: u64, io: &str) -> Result<()> {
    let benchmark = if hostile { "-bench=Hostile" } else { "-bench=Soak" };
    let mut command = go_test("soak", Profile::Release)?;
    command.args(["-v", benchmark, "-benchtime=1x", "-timeout=0"]);
    workspace::run(command.arg(format!("-duration={seconds}s")).arg(format!("-io={io}")))
}

/// Builds the servers, and returns the command that tests one package in a new network namespace.
fn go_test(package: &str, profile: Profile) -> Result<Command> {
    let unshare = unshare_command()?;
    let outer_namespace = fs::read_link("/proc/self/ns/net")
        .map_err(|error| format!("cannot read /proc/self/ns/net: {error}; mount /proc"))?;
    let relayd = match env::var_os(BINARY_VARIABLE) {
        Some(given) => path::absolute(given).map_err(|error| format!("{BINARY_VARIABLE}: {error}"))?,
        None => workspace::build_relayd(profile)?,
    };
    let derper = build_tool("tailscale.com/cmd/derper")?;
    let mut command = go(package);
    command
        .env(BINARY_VARIABLE, relayd)
        .env(DERPER_VARIABLE, derper)
        .env(DERPPROBE_VARIABLE, build_tool("tailscale.com/cmd/derpprobe")?)
        .env(TAILSCALED_VARIABLE, build_tool("tailscale.com/cmd/tailscaled")?)
        .env(WIREGUARD_VARIABLE, build_tool("golang.zx2c4.com/wireguard")?)
        .env(OUTER_NAMESPACE_VARIABLE, outer_namespace)
        // `-exec` wraps only the test binary, so the compiler can still download modules.
        .args(["test", "-count=1", "-vet=off", "-exec", &unshare]);
    Ok(command)
}

/// Builds one of the tools of `go.mod`, and returns its path.
fn build_tool(package: &str) -> Result<path::PathBuf> {
    let program = workspace::target_directory()?.join(package.rsplit('/').next().unwrap_or(package));
    workspace::run(go(".").args(["build", "-o"]).arg(&program).arg(package))?;
    Ok(program)
}

fn go(package: &str) -> Command {
    let mut command = Command::new("go");
    command.current_dir(workspace::root().join("tests/interop").join(package));
    command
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
