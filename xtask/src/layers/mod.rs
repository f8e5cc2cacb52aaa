//! Tests that no source file imports one that imports it, and that folders import only earlier layers.
//!
//! It reads paths and knows no types, so it does not see a call to a method that another file implements.

mod graph;
mod imports;
mod samples;

use std::fs;

use self::graph::Graph;
use crate::workspace;

/// A folder may import only those before it. The crate's other files and folders come last.
const LAYERS: &[(&str, &[&str])] = &[
    ("relayd", &["api", "config", "base", "dataplane", "control", "edge", "report"]),
    ("relayd-cli", &["values", "process", "config", "options", "commands"]),
];

fn graph_of(name: &str) -> Graph {
    let sources = workspace::root().join("crates").join(name).join("src");
    let read = |file: &str| fs::read_to_string(sources.join(file)).ok();
    imports::graph(&read).unwrap_or_else(|problem| panic!("{name}: {problem}"))
}

#[test]
fn no_file_imports_one_that_imports_it() {
    let mut cycles = Vec::new();
    for entry in fs::read_dir(workspace::root().join("crates")).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        cycles.extend(graph_of(&name).cycles().iter().map(|cycle| format!("{name}: {cycle}")));
    }
    cycles.sort();
    assert!(cycles.is_empty(), "move what both sides need into a file of its own:\n{}", cycles.join("\n"));
}

#[test]
fn a_folder_imports_only_earlier_layers() {
    let mut faults = Vec::new();
    for (name, layers) in LAYERS {
        faults.extend(graph_of(name).layer_faults(layers).iter().map(|fault| format!("{name}: {fault}")));
    }
    assert!(faults.is_empty(), "move the item to an earlier layer, or pass it in:\n{}", faults.join("\n"));
}
