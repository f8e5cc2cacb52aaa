//! The library over real sockets.
#![cfg(test)]

mod admin;
mod admission;
mod allocator;
mod bridge;
mod budget;
mod certificates;
mod derp;
mod embedding;
mod identity;
mod ktls;
mod machines;
mod mesh;
mod moves;
mod proxy;
mod rates;
mod reload;
mod removal;
mod restart;
mod site;
mod udp;
mod websocket;
mod wireguard;

mod support {
    pub mod derp;
    pub mod udp;
}
