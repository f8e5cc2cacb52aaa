//! Runs the `relayd` binary.
#![cfg(test)]

mod bench;
mod config;
mod rig;
mod serve;
#[cfg(feature = "tailnet")]
mod tailnet;
