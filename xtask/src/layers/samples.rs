//! Tests the checker on small crates.

use super::graph::Graph;
use super::imports;
use crate::workspace::Result;

fn read(files: &[(&str, &str)]) -> Result<Graph> {
    imports::graph(&|name| files.iter().find(|file| file.0 == name).map(|file| file.1.to_owned()))
}

/// What `a.rs` imports, if it holds `source`.
fn imports_of(source: &str) -> Vec<String> {
    let files = [
        ("lib.rs", "mod a; mod b; pub use b::Deep as Renamed; pub use b::*; pub struct Root;"),
        ("a.rs", &format!("mod child; {source}")),
        ("a/child.rs", "pub fn child() {} pub struct Child;"),
        ("b/mod.rs", "mod deep; pub(crate) use self::deep::{Deep, Made}; pub use crate::*; pub fn f() {}"),
        (
            "b/deep.rs",
            "pub struct Deep; make! { pub enum Made {} } #[macro_export] macro_rules! m { () => {} }",
        ),
    ];
    read(&files).unwrap().0["a.rs"].keys().cloned().collect()
}

#[test]
fn a_path_leads_to_the_file_that_defines_the_item() {
    for (source, file) in [
        ("use crate::Root;", "lib.rs"),
        ("use super::*;", "lib.rs"),
        ("use crate::{b::{Deep as _}};", "b/deep.rs"),
        ("use crate::Renamed;", "b/deep.rs"),
        ("use crate::Made;", "b/deep.rs"),
        ("use crate::f;", "b/mod.rs"),
        ("use crate::b::{self}; fn g() { b::Deep::new(); }", "b/deep.rs"),
        ("fn g() { use super::b::f; }", "b/mod.rs"),
        ("fn g(_: Vec<self::child::Child>) {}", "a/child.rs"),
        ("fn g() { child::child() }", "a/child.rs"),
        ("pub use child::child; fn g() { child() }", "a/child.rs"),
        ("pub use child::Child; impl Child {}", "a/child.rs"),
        ("fn g() { println!(\"{}\", [crate::b::f()]); }", "b/mod.rs"),
        ("fn g() { vec![S { ..child::child() }]; }", "a/child.rs"),
        ("fn g() { crate::m!(); }", "b/deep.rs"),
        ("struct S { #[arg(value_parser = crate::b::f)] field: u8 }", "b/mod.rs"),
        ("mod inline { use super::super::Root; }", "lib.rs"),
        ("#[cfg(not(test))] use crate::Root;", "lib.rs"),
    ] {
        assert_eq!(imports_of(source), [file], "{source}");
    }
}

#[test]
fn declarations_reexports_and_tests_import_nothing() {
    for source in [
        "",
        "pub use child::Child; pub(crate) use crate::Root; pub use crate::b::*;",
        "use std::fmt; use other::other; fn g(child: u8) { other(child); }",
        "pub use child::child; fn g() { m!(x.child()); }",
        "/// [`crate::Root`]\npub(in crate::a) fn g() {}",
        "#[cfg(test)] mod tests { use crate::Root; }",
        "#[cfg(all(test, unix))] mod in_a_file;",
        "struct S; impl S { #[cfg(test)] fn g(_: crate::Root) {} }",
    ] {
        assert_eq!(imports_of(source), [""; 0], "{source}");
    }
}

#[test]
fn each_component_is_reported_by_its_shortest_cycle() {
    let files = [
        ("main.rs", "mod a; mod b; #[path = \"other.rs\"] mod c; mod d; mod t; use a::A;"),
        ("a.rs", "pub struct A(crate::b::B, crate::d::D, crate::t::T);"),
        ("b.rs", "pub struct B(crate::c::C);"),
        ("other.rs", "pub struct C(crate::a::A, crate::b::B);"),
        ("d.rs", "mod e; pub struct D(e::E);"),
        ("d/e.rs", "pub struct E(super::D);"),
        ("t.rs", "#![cfg(test)] pub struct T(crate::a::A);"),
    ];
    assert_eq!(
        read(&files).unwrap().cycles(),
        [
            "a cycle among a.rs, b.rs, other.rs\n    b.rs imports other.rs (crate::c::C)\n    \
             other.rs imports b.rs (crate::b::B)",
            "a cycle among d.rs, d/e.rs\n    d.rs imports d/e.rs (e::E)\n    d/e.rs imports d.rs (super::D)",
        ]
    );
}

#[test]
fn an_import_from_a_later_layer_is_reported() {
    let files = [
        ("lib.rs", "mod low; mod high; mod top; use high::H;"),
        ("low/mod.rs", "pub struct L; use crate::high::H;"),
        ("high.rs", "pub struct H(crate::low::L, crate::top::T);"),
        ("top.rs", "pub struct T(crate::low::L);"),
    ];
    assert_eq!(
        read(&files).unwrap().layer_faults(&["low", "gone", "high"]),
        [
            "the layer gone has no file",
            "high.rs imports top.rs (crate::top::T)",
            "low/mod.rs imports high.rs (crate::high::H)",
        ]
    );
}

#[test]
fn a_crate_that_cannot_be_read_is_an_error() {
    assert_eq!(read(&[("lib.rs", "mod a;")]).err().unwrap(), "cannot read a/mod.rs");
    assert!(read(&[("lib.rs", "fn")]).err().unwrap().starts_with("cannot parse lib.rs"));
    assert!(read(&[]).is_err());
}
