//! The client against real relays, over loopback.
#![cfg(test)]

mod close;
mod derp;
mod polling;
mod proxy;
mod relays;
mod rig;
mod streams;
mod udp;
