//! The client against real relays, over loopback.
#![cfg(test)]

mod derp;
mod proxy;
mod rig;
mod udp;
