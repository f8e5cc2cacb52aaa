//! Tests that need more of the kernel than a host may offer. `cargo xtask vm-test` runs them in a guest.
#![cfg(test)]

mod kernel;
mod ktls;
mod ktls_rig;
mod wireguard;
mod wireguard_rig;

// Public, because these tests use only part of it.
#[expect(clippy::should_implement_trait)]
#[path = "../relay/support"]
pub mod support {
    pub mod derp;
    pub mod udp;
}
