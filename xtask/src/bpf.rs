//! Compiles the eBPF program. Its object is committed, so that building relayd needs no BPF toolchain.

use std::fs;
use std::process::Command;

use crate::workspace::{self, Result};

/// Another version makes other bytes of the same source.
const COMPILER: &str = "clang-14";

pub fn compile(only_check: bool) -> Result<()> {
    let directory = workspace::root().join("crates/relayd-kernel/bpf");
    let committed = directory.join("forward.o");
    let built = if only_check { workspace::target_directory()?.join("forward.o") } else { committed.clone() };
    // The kernel's headers for the host include some that only its own target has.
    let host = workspace::output(Command::new("cc").arg("-dumpmachine"))?;
    let mut clang = Command::new(COMPILER);
    clang.current_dir(&directory).args(["-target", "bpfel", "-O2", "-Wall", "-Werror", "-fno-ident"]);
    clang.arg("-idirafter").arg(format!("/usr/include/{}", host.trim()));
    workspace::run(clang.args(["-c", "forward.c", "-o"]).arg(&built))?;
    match fs::read(&built).ok() == fs::read(&committed).ok() {
        true => Ok(()),
        false => Err("forward.o is not what forward.c compiles to: run `cargo xtask bpf`".into()),
    }
}
