//! The library over real sockets.
#![cfg(test)]

mod admin;
mod derp;
mod embedding;
mod identity;
mod ktls;
mod mesh;
mod udp;

mod support {
    pub mod derp;
    pub mod udp;
}
