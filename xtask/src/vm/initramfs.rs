//! The guest's whole file system: busybox, modules, and the tests and programs with their libraries.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::directory::{make_directory, make_empty_directory};
use crate::workspace::{self, Result, output};

/// What the guest prints if the tests ran and passed.
pub const PASSED: &str = "vm-test: passed";

/// The host's programs that the tests run, and their packages. Busybox's `ip` cannot make namespaces.
const PROGRAMS: &[(&str, &str)] = &[
    ("/bin/bash", "bash"),
    ("/bin/ip", "iproute2"),
    ("/sbin/tc", "iproute2"),
    ("/usr/bin/setpriv", "util-linux"),
    ("/usr/bin/wg", "wireguard-tools"),
    ("/usr/sbin/nft", "nftables"),
];
const WG_QUICK: &str = "/usr/bin/wg-quick";

pub fn build(
    directory: &Path,
    modules: &[PathBuf],
    tests: &Path,
    relayd: &Path,
    test_args: &[String],
) -> Result<PathBuf> {
    let root = directory.join("root");
    make_empty_directory(&root)?;
    copy(Path::new("/bin/busybox"), &root.join("bin/busybox"))
        .map_err(|cause| format!("{cause}; install busybox-static"))?;
    copy_program(tests, &root, "tests")?;
    copy_program(relayd, &root, "usr/bin/relayd")?;
    for (program, package) in PROGRAMS {
        copy_program(Path::new(program), &root, &program[1..])
            .map_err(|cause| format!("{cause}; install {package}"))?;
    }
    copy(Path::new(WG_QUICK), &root.join(&WG_QUICK[1..]))?;
    for (order, module) in modules.iter().enumerate() {
        let name = module.file_name().unwrap_or_default().to_string_lossy();
        copy(module, &root.join(format!("modules/{order:03}-{name}")))?;
    }
    let init = root.join("init");
    fs::write(&init, init_script(test_args))
        .and_then(|()| fs::set_permissions(&init, fs::Permissions::from_mode(0o755)))
        .map_err(|error| format!("cannot write {}: {error}", init.display()))?;
    let pack = "find . | cpio --quiet -o -H newc -R 0:0 -O ../initramfs.cpio";
    workspace::run(Command::new("sh").current_dir(&root).args(["-c", pack]))?;
    Ok(directory.join("initramfs.cpio"))
}

/// Tests run one at a time, because they read the kernel's counters.
fn init_script(test_args: &[String]) -> String {
    let args: Vec<_> = test_args.iter().map(|arg| format!("'{}'", arg.replace('\'', r"'\''"))).collect();
    format!(
        "#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/usr/bin:/usr/sbin:/bin
mkdir -p /proc /sys /dev /tmp /etc /run /var
ln -s /run /var/run
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
ln -s /proc/self/fd /dev/fd
ip link set lo up
for module in /modules/*; do insmod $module; done
uname -sr
/tests --test-threads=1 --color=never {} && echo '{PASSED}'
reboot -f
",
        args.join(" ")
    )
}

fn copy_program(program: &Path, root: &Path, to: &str) -> Result<()> {
    copy(program, &root.join(to))?;
    let libraries = output(Command::new("ldd").arg(program))?;
    (libraries.split_whitespace().filter(|word| word.starts_with('/')))
        .try_for_each(|library| copy(Path::new(library), &root.join(&library[1..])))
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), make_directory)?;
    fs::copy(from, to).map(drop).map_err(|error| format!("cannot copy {}: {error}", from.display()))
}
