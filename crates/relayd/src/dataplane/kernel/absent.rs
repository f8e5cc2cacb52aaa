//! Stands in where the feature is off.

use std::future::Ready;
use std::net::SocketAddr;

use crate::Stats;
use crate::dataplane::udp::UdpEnv;

pub(super) enum Program {}

impl Program {
    pub fn load(_: &[SocketAddr], _is_required: bool, _: &UdpEnv) -> Result<(Self, Ready<()>), String> {
        Err("this relayd was built without the kernel-forwarding feature".into())
    }

    pub fn drop_capabilities(_keeps_program: bool) {}

    pub fn describe(&self) -> (String, Option<String>) {
        match *self {}
    }

    pub fn add_stats(&self, _: &mut Stats) {}

    pub fn stop(&self) {}
}
