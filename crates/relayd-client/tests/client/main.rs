//! The client against real relays, over loopback.
#![cfg(test)]

mod close;
mod derp;
mod polling;
mod proxy;
mod quic;
mod rig;
mod udp;
