//! Lists each limit with its comment, as Rust that `src/limits.rs` includes to get the values.

use std::error::Error;
use std::fmt::Write;
use std::path::Path;
use std::{env, fs};

const LIMITS: &str = "../crates/relayd-common/src/limits.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={LIMITS}");
    let source = fs::read_to_string(LIMITS)?;
    let (mut code, mut comment, mut module) = (String::from("&["), String::new(), "");
    for line in source.lines().map(str::trim) {
        if let Some(name) = line.strip_prefix("pub mod ").and_then(|rest| rest.strip_suffix(" {")) {
            module = name;
            write!(code, "({:?}, &[", comment.trim())?;
        } else if let Some((name, _)) = line.strip_prefix("pub const ").and_then(|rest| rest.split_once(':'))
        {
            write!(code, "({name:?}, &relayd_common::limits::{module}::{name}, {:?}),", comment.trim())?;
        } else if line == "}" {
            code += "]),";
        }
        comment = line.strip_prefix("///").map(|more| comment + more).unwrap_or_default();
    }
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("limits.rs"), code + "]")?)
}
