//! Lists each limit with its comment, as Rust that `src/limits.rs` includes to get the values.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const LIMITS: &str = "../crates/relayd-common/src/limits";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={LIMITS}");
    let index = fs::read_to_string(format!("{LIMITS}/mod.rs"))?;
    let mut code = String::from("&[");
    for module in index.lines().filter_map(|line| line.strip_prefix("pub mod ")?.strip_suffix(';')) {
        let source = fs::read_to_string(format!("{LIMITS}/{module}.rs"))?;
        let about = source.lines().next().unwrap_or_default().trim_start_matches("//! ");
        write!(code, "({about:?}, &[")?;
        let mut comment = String::new();
        for line in source.lines() {
            if let Some((name, _)) = line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':')) {
                write!(code, "({name:?}, &relayd_common::limits::{module}::{name}, {:?}),", comment.trim())?;
            }
            comment = line.strip_prefix("///").map(|more| comment + more).unwrap_or_default();
        }
        code += "]),";
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("limits.rs"), code + "]")?)
}
