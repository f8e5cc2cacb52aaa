//! Runs the tests in `crates/relayd/tests/vm` on Debian's kernels, in qemu.

mod directory;
mod initramfs;
mod kernel;

use std::env;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use self::directory::make_directory;
use self::initramfs::PASSED;
use self::kernel::{Kernel, META_PACKAGES, Source};
use crate::workspace::{self, Profile, Result, output};

/// Loaded in this order, each after what it depends on. The guest cannot load a module on demand.
const MODULES: &[&[&str]] = &[
    &["ctr", "ghash", "gcm", "chacha20", "poly1305", "chacha20poly1305", "tls"],
    &["veth", "wireguard", "sch_ingress", "cls_bpf"],
    &["hmac", "sha512", "drbg", "seqiv", "rfc4106", "xfrm_user", "esp6"],
    // For the rules that wg-quick adds to a default route.
    &["crc32c_generic", "nf_tables", "nft_ct", "nft_fib_ipv4"],
];
const TIMEOUT_SECONDS: &str = "300";

pub fn test(kernel_packages: &[PathBuf], test_args: &[String]) -> Result<()> {
    if env::consts::ARCH != "x86_64" {
        return Err("vm-test boots an x86-64 kernel: run it on an x86-64 host".into());
    }
    let directory = workspace::target_directory()?.join("vm");
    make_directory(&directory)?;
    let (relayd, tests) = (workspace::build_relayd(Profile::Debug)?, build_tests()?);
    let sources = match kernel_packages {
        [] => META_PACKAGES.map(Source::Apt).into(),
        given => vec![Source::Files(given)],
    };
    for source in sources {
        let kernel = Kernel::unpack(&directory, source)?;
        let modules = kernel.modules(&MODULES.concat())?;
        boot(&kernel.image, &initramfs::build(&directory, &modules, &tests, &relayd, test_args)?)?;
    }
    Ok(())
}

fn build_tests() -> Result<PathBuf> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace::root());
    let messages = output(cargo.args(["build", "--test", "vm", "--message-format=json-render-diagnostics"]))?;
    let mut executables =
        messages.split("\"executable\":\"").skip(1).filter_map(|rest| rest.split('"').next());
    let tests = executables.find(|path| path.rsplit('/').next().is_some_and(|name| name.starts_with("vm-")));
    tests.map(PathBuf::from).ok_or_else(|| "cargo did not name the test binary".into())
}

fn boot(kernel: &Path, initramfs: &Path) -> Result<()> {
    let mut qemu = Command::new("timeout")
        .args(["--foreground", TIMEOUT_SECONDS, "qemu-system-x86_64", "-accel", "tcg", "-cpu", "max"])
        .args(["-smp", "2", "-m", "1024", "-nic", "none", "-nodefaults", "-display", "none", "-no-reboot"])
        .args(["-serial", "stdio", "-append", "console=ttyS0 quiet panic=-1", "-kernel"])
        .args([kernel, Path::new("-initrd"), initramfs])
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .map_err(|error| format!("cannot run timeout: {error}"))?;
    let mut passed = false;
    let mut ran_none = false;
    for line in BufReader::new(qemu.stdout.take().ok_or("qemu has no console")?)
        .split(b'\n')
        .map_while(|line| line.ok())
    {
        let line = String::from_utf8_lossy(&line);
        println!("{}", line.trim_end());
        passed |= line.trim_end() == PASSED;
        ran_none |= line.starts_with("running 0 tests");
    }
    match qemu.wait().map_err(|error| format!("cannot wait for qemu: {error}"))? {
        status if status.code() == Some(124) => Err(format!("the guest did not end in {TIMEOUT_SECONDS} s")),
        status if !status.success() => {
            Err(format!("qemu failed ({status}); docs/testing.md lists what to install"))
        }
        _ if ran_none => Err("no test has that name".into()),
        _ if !passed => Err("the tests failed in the guest".into()),
        _ => Ok(()),
    }
}
