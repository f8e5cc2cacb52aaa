//! Runs the `relayd` binary.
#![cfg(test)]

mod config;
mod rig;
mod serve;
