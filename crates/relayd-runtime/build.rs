//! Sets `cfg(uring)` where `tokio-uring` builds, which is neither against musl nor for 32 bits.

fn main() {
    let is = |name, value| std::env::var(name).is_ok_and(|found| found == value);
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(uring)");
    if is("CARGO_CFG_TARGET_ENV", "gnu") && is("CARGO_CFG_TARGET_POINTER_WIDTH", "64") {
        println!("cargo::rustc-cfg=uring");
    }
}
