//! Seeded histories of each store of flows, compared with a model after every step.
#![cfg(test)]

mod forward;
mod hub;
mod mirror;
mod peer_relay;
