//! Runs the `relayd` binary.
#![cfg(test)]

mod admission;
mod bench;
mod config;
mod derper;
mod rates;
mod rig;
mod serve;
#[cfg(feature = "tailnet")]
mod tailnet;
mod tunnel;
