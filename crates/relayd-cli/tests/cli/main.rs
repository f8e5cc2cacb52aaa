//! Runs the `relayd` binary.
#![cfg(test)]

mod admission;
mod bench;
mod check;
mod config;
mod derper;
mod doctor;
mod exhaustion;
mod init;
mod logs;
mod machines;
mod rates;
mod reload;
mod rig;
mod serve;
mod shortage;
mod status;
mod systemd;
#[cfg(feature = "tailnet")]
mod tailnet;
mod tunnel;
