//! Runs each fuzz target under libFuzzer.

use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::workspace::{self, Result};

/// What cargo-fuzz passes, without a sanitizer: the parsers are safe Rust, and this way stable Rust will do.
const RUSTFLAGS: &str = "--cfg fuzzing --cfg fuzzing_libfuzzer -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-level=4 -Cllvm-args=-sanitizer-coverage-inline-8bit-counters \
    -Cllvm-args=-sanitizer-coverage-pc-table -Cllvm-args=-sanitizer-coverage-trace-compares";

pub fn run(seconds: u32, filter: &str) -> Result<()> {
    let mut failed = Vec::new();
    for (package, program) in build()? {
        let list = workspace::output(Command::new(&program).args(["--list", "fuzz::"]))?;
        for test in list.lines().filter_map(|line| line.strip_suffix(": test")) {
            let name = format!("{package}::{}", test.replace("fuzz::", ""));
            if name.contains(filter) && !fuzz(&program, test, &name, seconds)? {
                failed.push(name);
            }
        }
    }
    if failed.is_empty() {
        Ok(())
    } else {
        Err(format!("inputs in target/corpus break {}", failed.join(", ")))
    }
}

/// Each package's name and unit-test program.
fn build() -> Result<Vec<(String, String)>> {
    let mut cargo = workspace::cargo();
    // With a target named, build scripts are not instrumented.
    cargo.args([
        "test",
        "--no-run",
        "--lib",
        "--bins",
        "--profile=fuzz",
        "--target=host-tuple",
        "--message-format=json-render-diagnostics",
    ]);
    // A crate with no target would lack libFuzzer, and so fail to link.
    for entry in fs::read_dir(workspace::root().join("crates")).into_iter().flatten().flatten() {
        if fs::read_to_string(entry.path().join("Cargo.toml")).is_ok_and(|text| text.contains("relayd-fuzz"))
        {
            cargo.arg("--package").arg(entry.file_name());
        }
    }
    let messages = workspace::output(cargo.env("RUSTFLAGS", RUSTFLAGS))?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let program = |message: Value| {
        let package = message["manifest_path"].as_str()?.rsplit('/').nth(1)?.to_owned();
        Some((
            package,
            message["executable"].as_str().filter(|_| message["profile"]["test"] == true)?.to_owned(),
        ))
    };
    Ok(messages.filter_map(program).collect())
}

fn fuzz(program: &str, test: &str, name: &str, seconds: u32) -> Result<bool> {
    let directory = workspace::target_directory()?.join("corpus").join(name.replace("::", "."));
    fs::create_dir_all(directory.join("inputs"))
        .map_err(|error| format!("{}: {error}", directory.display()))?;
    let run = Command::new(program)
        .args([test, "--exact", "--nocapture"])
        .current_dir(&directory)
        .env("FUZZ_CORPUS", "inputs")
        .env("BOLERO_LIBFUZZER_ARGS", format!("inputs -max_total_time={seconds} -timeout=10"))
        .output()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let log = String::from_utf8_lossy(&run.stderr);
    let done = log.lines().find(|line| line.starts_with("Done ")).filter(|_| run.status.success());
    match done {
        Some(summary) => println!("{name}: {summary}"),
        None => {
            println!("{name} failed:\n{}", &log[log.floor_char_boundary(log.len().saturating_sub(3000))..])
        }
    }
    Ok(done.is_some())
}
